#include "formats/file.h"

#include <sys/resource.h>

#include <csignal>

#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

namespace fs = std::filesystem;

int64_t entries(const TempDir& folder) {
  return std::distance(fs::directory_iterator(folder.path()), fs::directory_iterator());
}

void save(const fs::path& path, const std::string& text) {
  writeAtomically(path, [&](std::ostream& out) { out << text; });
}

TEST(File, ReadsUpToTheLimit) {
  const TempDir folder;
  const std::string text(100'000, 'x');
  const fs::path path = folder.write("a", text);
  EXPECT_EQ(readFile(path, 100'000), text);
  EXPECT_EQ(MappedFile(path).text(), text);
  EXPECT_TRUE(refuses([&] { readFile(path, 99'999); }, {path.string(), "99999"}));
  EXPECT_TRUE(MappedFile(folder.write("empty", "")).bytes().empty());
}

TEST(File, NamesAMissingFileOrAFolder) {
  const TempDir folder;
  EXPECT_TRUE(refuses([&] { readFile(folder.path() / "absent", 9); }, {"absent", "No such file"}));
  EXPECT_TRUE(refuses([&] { return MappedFile(folder.path() / "absent"); }, {"absent", "No such file"}));
  EXPECT_TRUE(refuses([&] { readFile(folder.path(), 9); }, {"folder"}));
  EXPECT_TRUE(refuses([&] { return MappedFile(folder.path()); }, {"folder"}));
}

TEST(File, AnExceptionLeavesTheOldFileAndNoLitter) {
  const TempDir folder;
  const fs::path path = folder.write("a", "old");
  const auto fail = [](std::ostream& out) {
    out << "half" << std::flush;
    throw InputError("stop");
  };
  EXPECT_TRUE(refuses([&] { writeAtomically(path, fail); }, {"stop"}));
  EXPECT_EQ(readFile(path, 9), "old");
  EXPECT_EQ(entries(folder), 1);
}

TEST(File, AFullDiskLeavesTheOldFileAndNoLitter) {
  const TempDir folder;
  const fs::path path = folder.write("a", "old");
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  // One fails only when the stream is closed, the other while writing.
  const bool buffered =
      refuses<Error>([&] { save(path, std::string(1001, 'x')); }, {"cannot write", "too large"});
  const bool direct =
      refuses<Error>([&] { save(path, std::string(100'000, 'x')); }, {"cannot write", "too large"});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(buffered);
  EXPECT_TRUE(direct);
  EXPECT_EQ(readFile(path, 9), "old");
  EXPECT_EQ(entries(folder), 1);
}

TEST(File, WritesThroughLinksAndKeepsPermissions) {
  const TempDir folder;
  const fs::path link = folder.path() / "link";
  const fs::path real = folder.path() / "real";
  fs::create_symlink("real", link);
  save(link, "one");
  const fs::perms ownerOnly = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(real, ownerOnly);
  save(link, "two");
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(readFile(real, 9), "two");
  EXPECT_EQ(fs::status(real).permissions(), ownerOnly);
}

TEST(File, ChecksATargetWithoutTouchingIt) {
  const TempDir folder;
  checkWritable(folder.path() / "new");
  EXPECT_EQ(entries(folder), 0);
  fs::create_symlink("loop", folder.path() / "loop");
  EXPECT_TRUE(refuses([&] { checkWritable(folder.path() / "loop"); }, {"loop"}));
  EXPECT_TRUE(refuses([&] { checkWritable(folder.path() / "no" / "a"); }, {"no/a", "folder does not exist"}));
  EXPECT_TRUE(refuses([&] { checkWritable(folder.path()); }, {"not a folder"}));
  EXPECT_TRUE(refuses([&] { checkWritable(folder.path() / std::string(300, 'n')); }, {"too long"}));
}

}  // namespace
}  // namespace trestle::test
