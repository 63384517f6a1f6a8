#include "formats/description_json.h"
#include "formats/file.h"
#include "formats/nntrainer_bin.h"
#include "formats/safetensors.h"
#include "test/formats/arrays.h"
#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

std::string safetensors(const std::string& header, const std::string& data) {
  return bytesOf<uint64_t>({header.size()}) + header + data;
}

TensorFile safetensorsFrom(const std::string& bytes) {
  return readSafetensors(TempDir().write("w.safetensors", bytes));
}

std::string entry(const std::string& name, const std::string& type, const std::string& shape,
                  const std::string& offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, type, shape, offsets);
}

TEST(Safetensors, ReadsHandBuiltBytesInTheOrderOfTheData) {
  const TensorFile file =
      safetensorsFrom(safetensors("{" + entry("a", "F32", "2", "1,9") + "," + entry("b", "U8", "", "0,1") +
                                      R"(,"__metadata__":{"k":"v"}}  )",
                                  "\7" + bytesOf<float>({1.5F, -2})));
  ASSERT_EQ(file.tensors.size(), 2);
  EXPECT_EQ(file.tensors[0].name, "b");
  EXPECT_EQ(file.tensors[0].array.toVector(), std::vector{7.0F});
  EXPECT_EQ(file.tensors[1].array.toVector(), (std::vector{1.5F, -2.0F}));
  EXPECT_EQ(file.metadata.at("k"), "v");
}

TEST(Safetensors, RoundTripsAnyTensors) {
  const TempDir folder;
  std::mt19937 random(2);
  for (int count = 0; count < 30; ++count) {
    TensorFile file{{}, {{"note", "\"quoted\"\n\xc3\xa9"}}};
    for (int i = 0; i < count; ++i) file.tensors.push_back({fmt::format("layer/{}", i), randomArray(random)});
    writeSafetensors(folder.path() / "w", file);
    const TensorFile back = readSafetensors(folder.path() / "w");
    EXPECT_EQ(back.metadata, file.metadata);
    ASSERT_EQ(back.tensors.size(), count);
    for (const NamedArray& tensor : file.tensors) {
      const auto found = std::ranges::find(back.tensors, tensor.name, &NamedArray::name);
      ASSERT_NE(found, back.tensors.end());
      EXPECT_TRUE(identical(found->array, tensor.array));
    }
  }
}

TEST(Safetensors, RefusesBadFiles) {
  const auto read = [](const std::string& entries, const std::string& data) {
    return [=] { safetensorsFrom(safetensors("{" + entries + "}", data)); };
  };
  const std::string a = entry("a", "U8", "2", "0,2");
  EXPECT_TRUE(refuses(read(a + "," + entry("b", "U8", "2", "1,3"), "123"), {"'b'", "overlaps"}));
  EXPECT_TRUE(refuses(read(a + "," + entry("b", "U8", "1", "3,4"), "1234"), {"'b'", "gap"}));
  EXPECT_TRUE(refuses(read(a, "123"), {"2 bytes", "are 3"}));
  EXPECT_TRUE(refuses(read(entry("a", "F32", "2", "0,2"), "12"), {"'a'", "F32[2]"}));
  EXPECT_TRUE(refuses(read(entry("a", "U8", "1000000000000", "0,1000000000000"), ""), {"cut short"}));
  EXPECT_TRUE(refuses(read(entry("a", "U8", "-1", "0,1"), "1"), {"whole numbers"}));
  EXPECT_TRUE(refuses(read(entry("a", "F8_E8M0", "1", "0,1"), "1"), {"F8_E8M0"}));
  EXPECT_TRUE(refuses(read(R"("a":3)", ""), {"damaged"}));
  EXPECT_TRUE(refuses(read(R"("__metadata__":{"k":1})", ""), {"damaged"}));
  EXPECT_TRUE(
      refuses(read(R"("a":)" + std::string(100'000, '[') + std::string(100'000, ']'), ""), {"256 deep"}));
  const std::string whole = safetensors("{" + a + "}", "12");
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(refuses([&] { safetensorsFrom(whole.substr(0, size)); }, {"w.safetensors"})) << size;
  }
  EXPECT_TRUE(
      refuses([] { writeSafetensors(TempDir().path() / "w", {{{"a", {}}, {"a", {}}}}); }, {"'a'", "in use"}));
}

TEST(DescriptionJson, KeepsOrderAndSurvivesAnyBytes) {
  const Description description{{"z", {{"unit", "3"}, {"a", "\"x\"\\"}}}, {"", {{"path", "caf\xe9"}}}};
  const Description back = descriptionFromJson(toJson(description), {"w.safetensors", "here"});
  ASSERT_EQ(back.size(), 2);
  EXPECT_EQ(back[0].name, "z");
  EXPECT_EQ(back[0].settings.at(0).key, "unit");
  EXPECT_EQ(back[0].settings.at(1).value, "\"x\"\\");
  EXPECT_EQ(back[1].settings.at(0).value, "caf\xef\xbf\xbd");
  EXPECT_EQ(back[1].settings.at(0).origin.folder, "here");
  for (const char* text : {"", "{}", "[1]", R"([{"name":"a","settings":[["k"]]}])"}) {
    EXPECT_TRUE(refuses([&] { descriptionFromJson(text, {"w"}); }, {"w: ", "damaged"})) << text;
  }
}

/// A frozen weight of one value, then a trained one of two.
BinFile binFrom(const std::string& bytes) {
  return readBin(TempDir().write("w.bin", bytes), {{1}, {1, 2}}, {false, true});
}

TEST(NntrainerBin, ReadsAndRewritesEveryLayoutButNotWhenCutShort) {
  const TempDir folder;
  const std::string weights = bytesOf<float>({1, 2, 3});
  const std::string progress = bytesOf<uint32_t>({5, 600});
  const std::string moments = bytesOf<float>({4, 5, 6, 7});
  for (const std::string& tail : {std::string(), progress, "adam" + progress, "adam" + moments + progress}) {
    const std::string bytes = weights + tail;
    const BinFile file = binFrom(bytes);
    EXPECT_EQ(file.weights.at(1).shape(), (Dims{1, 2}));
    EXPECT_EQ(file.weights.at(1).toVector(), (std::vector<float>{2, 3}));
    EXPECT_EQ(file.adamMarker, tail.starts_with("adam"));
    EXPECT_EQ(file.progress, tail.empty() ? std::nullopt : std::optional(std::pair(5U, 600U)));
    writeBin(folder.path() / "w.bin", file);
    EXPECT_EQ(readFile(folder.path() / "w.bin", 99), bytes);
    EXPECT_TRUE(refuses([&] { binFrom(bytes.substr(0, bytes.size() - 4)); }, {"w.bin", "take 12"}))
        << tail.size();
    EXPECT_TRUE(refuses([&] { binFrom(bytes + "x"); }, {"take 12"}));
  }
  const BinFile full = binFrom(weights + "adam" + moments + progress);
  ASSERT_EQ(full.moments.size(), 2);
  EXPECT_EQ(full.moments[1].toVector(), (std::vector<float>{6, 7}));
  const BinFile inference = binFrom(weights + "adam");
  EXPECT_TRUE(inference.adamMarker && !inference.progress && inference.moments.empty());
}

}  // namespace
}  // namespace trestle::test
