#include <gtest/gtest.h>

#include "contexts/codegen/cache.h"
#include "contexts/cuda/compiler.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

namespace fs = std::filesystem;

class KernelCache : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const char* given = std::getenv("XDG_CACHE_HOME")) before_ = given;
    moveTo(folder.path());
  }
  void TearDown() override { moveTo(before_); }
  static void moveTo(const fs::path& path) { setenv("XDG_CACHE_HOME", path.c_str(), 1); }
  fs::path onlyEntry() const {
    const std::vector<fs::path> entries(fs::directory_iterator(folder.path() / "trestle"), {});
    EXPECT_EQ(entries.size(), 1);
    return entries.at(0);
  }

  TempDir folder;

 private:
  std::string before_;
};

TEST_F(KernelCache, KeepsValuesByKey) {
  const std::string value("a\0\nb", 4);
  codegen::storeCached("key", value);
  EXPECT_EQ(codegen::loadCached("key"), value);
  EXPECT_EQ(codegen::loadCached("ke"), std::nullopt);
}

TEST_F(KernelCache, AnEntryCutAnywhereIsAMiss) {
  codegen::storeCached("key", "value");
  const fs::path entry = onlyEntry();
  for (auto size = fs::file_size(entry); size-- > 0;) {
    fs::resize_file(entry, size);
    EXPECT_EQ(codegen::loadCached("key"), std::nullopt) << size;
  }
}

TEST_F(KernelCache, ADamagedOrUnusableCacheStillGivesTheCode) {
  const std::string text = "extern \"C\" __global__ void run() {}";
  const std::string code = cuda::compileCached(text, 75);
  std::fstream(onlyEntry(), std::ios::in | std::ios::out).seekp(-100, std::ios::end) << "damage";
  EXPECT_EQ(cuda::compileCached(text, 75), code);
  EXPECT_NE(cuda::compileCached(text, 90), code);
  moveTo(folder.write("a file", ""));
  EXPECT_EQ(cuda::compileCached(text, 75), code);
}

}  // namespace
}  // namespace trestle::test
