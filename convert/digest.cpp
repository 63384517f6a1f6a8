#include "convert/digest.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "engine/library.h"
#include "graph/error.h"

namespace trestle {

std::string digestOf(const char* algorithm, std::initializer_list<std::string_view> parts) {
  static const Library crypto(fmt::format("libcrypto.so.{}", OPENSSL_SHLIB_VERSION));
  const auto destroy = crypto.find<decltype(EVP_MD_CTX_free)>("EVP_MD_CTX_free");
  const std::unique_ptr<EVP_MD_CTX, decltype(destroy)> state(
      crypto.find<decltype(EVP_MD_CTX_new)>("EVP_MD_CTX_new")(), destroy);
  const EVP_MD* kind = crypto.find<decltype(EVP_get_digestbyname)>("EVP_get_digestbyname")(algorithm);
  bool isGood = state && crypto.find<decltype(EVP_DigestInit)>("EVP_DigestInit")(state.get(), kind) == 1;
  const auto update = crypto.find<decltype(EVP_DigestUpdate)>("EVP_DigestUpdate");
  for (const std::string_view part : parts)
    isGood = isGood && update(state.get(), part.data(), part.size()) == 1;
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int size = 0;
  if (!isGood ||
      crypto.find<decltype(EVP_DigestFinal)>("EVP_DigestFinal")(state.get(), digest.data(), &size) != 1)
    throw Error("libcrypto cannot compute {}", algorithm);
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

}  // namespace trestle
