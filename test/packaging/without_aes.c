/* Preloaded, it hides the AES extension, as QEMU has no Arm processor without it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/auxv.h>

unsigned long getauxval(unsigned long type) {
  unsigned long (*const real)(unsigned long) = dlsym(RTLD_NEXT, "getauxval");
  return type == AT_HWCAP ? real(type) & ~(HWCAP_AES | HWCAP_PMULL) : real(type);
}
