#include "formats/file.h"
#include "formats/idx.h"
#include "formats/npy.h"
#include "test/formats/arrays.h"
#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

using namespace std::string_literals;
using Numbers = std::vector<int64_t>;

std::string npy(const std::string& type, const std::string& shape, const std::string& data,
                bool fortran = false, char version = 1) {
  const std::string header = fmt::format("{{'descr': {}, 'fortran_order': {}, 'shape': {}, }}\n", type,
                                         fortran ? "True" : "False", shape);
  const std::string length = bytesOf<size_t>({header.size()}).substr(0, version == 1 ? 2 : 4);
  return "\x93NUMPY"s + version + '\0' + length + header + data;
}

Array npyFrom(const std::string& bytes) { return readNpy(TempDir().write("a.npy", bytes)); }
Array idxFrom(const std::string& bytes) { return readIdx(TempDir().write("a.idx", bytes)); }

TEST(Npy, RoundTripsAnyArray) {
  const TempDir folder;
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const Array array = randomArray(random);
    writeNpy(folder.path() / "a.npy", array);
    const Array expected = array.dtype() == DType::bf16 ? array.to(DType::f32) : array;
    EXPECT_TRUE(identical(readNpy(folder.path() / "a.npy"), expected)) << toString(array.type());
    EXPECT_EQ((file_size(folder.path() / "a.npy") - expected.bytes().size()) % 64, 0);
  }
}

TEST(Npy, WidensTypesItDoesNotHave) {
  EXPECT_EQ(npyFrom(npy("'<i2'", "(3,)", bytesOf<int16_t>({-2, 3, -32768}))).toVector<int64_t>(),
            (Numbers{-2, 3, -32768}));
  EXPECT_EQ(npyFrom(npy("'>u2'", "(2,)", "\xff\xfe\x00\x01"s)).toVector<int64_t>(), (Numbers{65534, 1}));
  EXPECT_EQ(npyFrom(npy("'<u8'", "()", bytesOf<uint64_t>({INT64_MAX}))).toVector<int64_t>(),
            Numbers{INT64_MAX});
  EXPECT_TRUE(identical(npyFrom(npy("'|b1'", "(2,)", "\7\0"s)),
                        Array({2}, std::vector<int8_t>{1, 0}).to(DType::boolean)));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'<u8'", "()", bytesOf<uint64_t>({UINT64_MAX}))); },
                      {"18446744073709551615"}));
}

TEST(Npy, ReadsEveryVersionAndFortranOrder) {
  for (const char version : {'\1', '\2', '\3'}) {
    const Array array = npyFrom(npy("'|u1'", "(2L, 3L)", "\1\4\2\5\3\6", true, version));
    EXPECT_EQ(array.shape(), (Dims{2, 3}));
    EXPECT_EQ(array.toVector<int64_t>(), (Numbers{1, 2, 3, 4, 5, 6}));
  }
}

TEST(Npy, RefusesBadFiles) {
  EXPECT_TRUE(refuses([] { npyFrom(npy("'<f4'", "(1000000, 1000000)", "")); },
                      {"a.npy", "4000000000000", "cut short"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'|u1'", "(1,)", "ab")); }, {"1 bytes", "are 2"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'|u1'", "(-1,)", "")); }, {"'-1'"}));
  EXPECT_TRUE(
      refuses([] { npyFrom(npy("'|u1'", "(99999999999999999999,)", "")); }, {"99999999999999999999"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'<c8'", "()", "12345678")); }, {"c8", "astype"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'|O'", "()", "")); }, {"'O'"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("[('a', '<f4')]", "()", "1234")); }, {"record"}));
  EXPECT_TRUE(refuses([] { npyFrom(npy("'|u1'", "()", "a", false, 4)); }, {"version 4"}));
  EXPECT_TRUE(refuses([] { npyFrom("PK\3\4 and so on"); }, {".npz"}));
  const std::string whole = npy("'<f4'", "(2,)", "12345678");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(refuses([&] { npyFrom(whole.substr(0, size)); }, {"a.npy"})) << size;
  }
}

std::string plainIdx() { return "\0\0\x08\2\0\0\0\2\0\0\0\3\1\2\3\4\5\xff"s; }
/// plainIdx() after gzip.
std::string gzippedIdx() {
  return "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x63\x60\xe0\x60\x62\x60\x60\x00"
         "\x61\x66\x46\x26\x66\x16\xd6\xff\x00\xf0\xde\x5f\x21\x12\x00\x00\x00"s;
}

TEST(Idx, ReadsPlainAndGzippedFiles) {
  const Array expected({2, 3}, std::vector<uint8_t>{1, 2, 3, 4, 5, 255});
  EXPECT_TRUE(identical(idxFrom(plainIdx()), expected));
  EXPECT_TRUE(identical(idxFrom(gzippedIdx()), expected));
  EXPECT_EQ(idxFrom("\0\0\x0b\1\0\0\0\2\xff\xfe\1\0"s).toVector<int64_t>(), (Numbers{-2, 256}));
  EXPECT_EQ(idxFrom("\0\0\x0d\1\0\0\0\1\x3f\xc0\0\0"s).toVector(), std::vector{1.5F});
}

TEST(Idx, MapsOnlyWholePlainFilesOfBytes) {
  const auto mapped = [](const std::string& bytes) { return mapIdx(TempDir().write("a.idx", bytes)); };
  const MappedArray array = mapped(plainIdx()).value_or(MappedArray{});
  ASSERT_EQ(toString(array.type), "u8[2, 3]");
  EXPECT_TRUE(std::ranges::equal(std::span(array.values.get(), 6), idxFrom(plainIdx()).bytes()));
  for (const std::string& other : {gzippedIdx(), plainIdx() + "x", "\0\0\x0d\1\0\0\0\1\x3f\xc0\0\0"s})
    EXPECT_FALSE(mapped(other));
}

TEST(Idx, RefusesBadFiles) {
  for (const std::string& whole : {plainIdx(), gzippedIdx()}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_TRUE(refuses([&] { idxFrom(whole.substr(0, size)); }, {"a.idx"}))
          << size << " of " << whole.size();
    }
  }
  std::string wrongChecksum = gzippedIdx();
  ++wrongChecksum[wrongChecksum.size() - 8];
  EXPECT_TRUE(refuses([&] { idxFrom(wrongChecksum); }, {"damaged"}));
  EXPECT_TRUE(refuses([] { idxFrom(plainIdx() + "x"); }, {"more data"}));
  EXPECT_TRUE(refuses([] { idxFrom("1,2,3\n4,5,6\n"); }, {"not an idx file"}));
  EXPECT_TRUE(refuses([] { idxFrom("\0\0\x08\2\xff\xff\xff\xff\0\0\xff\xff"s); }, {"cut short"}));
}

TEST(Idx, ReadsFashionMnist) {
  const std::filesystem::path folder = "/usr/share/datasets/fashion-mnist";
  if (!exists(folder)) GTEST_SKIP() << "the package dataset-fashion-mnist is not installed";
  EXPECT_EQ(readIdx(folder / "t10k-images-idx3-ubyte.gz").type(), (TensorType{DType::u8, {10000, 28, 28}}));
  const Numbers labels = readIdx(folder / "t10k-labels-idx1-ubyte.gz").toVector<int64_t>();
  for (int64_t label = 0; label < 10; ++label) EXPECT_EQ(std::ranges::count(labels, label), 1000);
}

}  // namespace
}  // namespace trestle::test
