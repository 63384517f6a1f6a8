#include "formats/ini.h"

#include <future>

#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

using namespace std::string_literals;

/// "[a] x=1 y=2 [b] z=3".
std::string flatten(const Description& description) {
  std::vector<std::string> words;
  for (const Section& section : description) {
    words.push_back("[" + section.name + "]");
    for (const Setting& setting : section.settings) words.push_back(setting.key + "=" + setting.value);
  }
  return join(words, " ");
}

class Ini : public ::testing::Test {
 protected:
  Description read(const std::string& text, const std::vector<std::string>& overrides = {}) const {
    return readIni(folder.write("m.ini", text), overrides);
  }
  std::string flat(const std::string& text, const std::vector<std::string>& overrides = {}) const {
    return flatten(read(text, overrides));
  }
  /// Also checks that nothing is printed.
  ::testing::AssertionResult rejects(const std::string& text,
                                     std::initializer_list<std::string> parts) const {
    ::testing::internal::CaptureStderr();
    const ::testing::AssertionResult result = refuses([&] { read(text); }, parts);
    EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
    return result;
  }

  TempDir folder;
};

TEST_F(Ini, FollowsTheLexicalRules) {
  EXPECT_EQ(flat("; note\n[ Fc ] # a=b\n  Unit = 30 # wide\nPath = \"A #1; b\" ; note\nq='x'\nk=a;b\ne=\nf= "
                 "# c\nu=a=b"),
            "[fc] unit=30 path=A #1; b q=x k=a e= f= u=a=b");
  EXPECT_EQ(flat("[a]\nlist = x, \\\n y,\\  \nz\nlast = 1\\"), "[a] list=x,  y,z last=1");
  EXPECT_EQ(flat("[]\ntype=x\n[]\ntype=y\n[a:b]\nk:l=1\n"), "[] type=x [] type=y [a:b] k:l=1");
  EXPECT_EQ(flat("#" + std::string(5000, 'c') + "\n[a]\n"), "[a]");
  EXPECT_EQ(flat("[a]\nx\u00a0=\u00a0y\u00a0\nz='\u00a0'"), "[a] x=y z=\u00a0");
  EXPECT_EQ(flat(""), "");
}

TEST_F(Ini, LineEndsAndABomChangeNothing) {
  for (const char* text :
       {"[a]\n\npath = d/x.npy\n", "\xef\xbb\xbf[a]\r\n\r\npath = d/x.npy\r\n", "[a]\r\rpath = d/x.npy"}) {
    const Description description = read(text);
    EXPECT_EQ(flatten(description), "[a] path=d/x.npy");
    const Origin& origin = description.at(0).settings.at(0).origin;
    EXPECT_EQ(origin.place, (folder.path() / "m.ini:3").string());
    EXPECT_EQ(origin.folder, folder.path());
  }
}

TEST_F(Ini, WarnsWhenACommentSwallowsALine) {
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(flat("[a]\n# in C:\\data\\\nunit=3\n"), "[a]");
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("m.ini:3: this line is part of the comment"),
            std::string::npos);
}

TEST_F(Ini, NamesTheLineOfAMistake) {
  EXPECT_TRUE(rejects("[a]\nx=1\\\n2\nunit 3\n", {"m.ini:4", "'unit 3'"}));
  EXPECT_TRUE(rejects("[a]\nunit # x=3\n", {"m.ini:2"}));
  EXPECT_TRUE(rejects("[a]\n= 3\n", {"m.ini:2"}));
  EXPECT_TRUE(rejects("\nx=1\n[a]\n", {"m.ini:2", "before the first [section]"}));
  EXPECT_TRUE(rejects("[a\n", {"m.ini:1", "closing ]"}));
  EXPECT_TRUE(rejects("[a] x=1\n", {"m.ini:1", "only a comment"}));
  EXPECT_TRUE(rejects("[a]\nx=\"a\", \"b\"\n", {"m.ini:2", "closing quote"}));
  EXPECT_TRUE(rejects("[a]\nx=\"a\n", {"m.ini:2", "no closing quote"}));
  EXPECT_TRUE(rejects("\xff\xfe[\0a\0]\0"s, {"m.ini", "UTF-16"}));
  EXPECT_TRUE(rejects("[\0a\0]\0"s, {"m.ini", "UTF-16"}));
  EXPECT_EQ(read("[a]\nx=" + std::string(1020, 'v')).at(0).settings.at(0).value.size(), 1020);
  EXPECT_TRUE(rejects("[a]\nx=" + std::string(1021, 'v'), {"m.ini:2", "1022"}));
}

TEST_F(Ini, RepeatsMustAgree) {
  EXPECT_EQ(flat("[a]\nx=1\nX = \"1\"\n[b]\n[A]\ny=2\n"), "[a] x=1 y=2 [b]");
  EXPECT_EQ(flat("[model]\ntype=n\n[model]\ntype=n\n"), "[model] type=n");
  EXPECT_TRUE(rejects("[a]\nunit=1\nUnit=2\n", {"m.ini:2", "m.ini:3", "'1'", "'2'"}));
  EXPECT_TRUE(rejects("[a]\ntype=relu\n[a]\ntype=relu\n", {"m.ini:1", "m.ini:3", "own name"}));
}

TEST_F(Ini, ReadsALongFileInSeveralThreads) {
  std::string text;
  for (int i = 0; i < 10'000; ++i) text += fmt::format("[l{0}]\ntype=fc\nunit={0}\n", i);
  const std::filesystem::path path = folder.write("long.ini", text);
  auto other = std::async(std::launch::async, [&] { return readIni(path); });
  for (const Description& description : {readIni(path), other.get()}) {
    ASSERT_EQ(description.size(), 10'000);
    for (int i = 0; i < 10'000; ++i) ASSERT_EQ(description[i].settings.at(1).value, std::to_string(i));
  }
}

TEST_F(Ini, SplicesBackbones) {
  folder.write("sub/outer.ini",
               "[Model]\nepochs=9\n[x]\nbackbone=sub/inner.ini\ntrainable=true\n[c]\ntype=fc\n");
  folder.write("sub/inner.ini", "[b]\ntype=fc\n");
  const Description description =
      read("[a]\ntype=in\n[bb]\nbackbone=sub/outer.ini\ntrainable=false\ninput_layers=a\n[d]\n");
  EXPECT_EQ(flatten(description),
            "[a] type=in [b] type=fc trainable=false input_layers=a [c] type=fc trainable=false [d]");
  EXPECT_TRUE(description[1].origin.place.ends_with("inner.ini:1"));
  EXPECT_EQ(description[1].origin.folder, folder.path());

  folder.write("shaped.ini", "[s]\ninput_shape=3\ntrainable=false\n");
  EXPECT_EQ(flat("[]\nbackbone=shaped.ini\ninput_shape=4\n"), "[s] input_shape=3 trainable=false");
}

TEST_F(Ini, ASecondCopyRefersToItself) {
  folder.write("block.ini", "[a]\n[b]\ninput_layers=A(0), in\nshared_from=a\n");
  EXPECT_EQ(flat("[x]\nbackbone=block.ini\n[y]\nbackbone=block.ini\ninput_layers=b\n[a_2]\n"),
            "[a] [b] input_layers=A(0), in shared_from=a "
            "[a_3] input_layers=b [b_2] input_layers=a_3(0), in shared_from=a_3 [a_2]");
  EXPECT_TRUE(rejects("[x]\nbackbone=block.ini\n[b]\n", {"m.ini:3", "block.ini:2", "rename"}));
}

TEST_F(Ini, RefusesBadBackbones) {
  folder.write("back.ini", "[y]\nbackbone=./m.ini\n");
  folder.write("bare.ini", "[model]\n");
  EXPECT_TRUE(rejects("[x]\nbackbone=back.ini\n", {"back.ini:2", "includes itself"}));
  EXPECT_TRUE(rejects("[x]\nbackbone=bare.ini\n", {"m.ini:2", "no layers"}));
  EXPECT_TRUE(rejects("[x]\nbackbone=absent.ini\n", {"m.ini:2", "no file"}));
  EXPECT_TRUE(rejects("[x]\nbackbone=net.tflite\n", {"m.ini:2", "net.tflite", "only .ini"}));
  EXPECT_TRUE(rejects("[x]\nbackbone=bare.ini\ntrainible=false\n", {"m.ini:3", "did you mean 'trainable'"}));
  folder.write("0.ini", "[leaf]\n");
  for (int i = 1; i <= 30; ++i) {
    folder.write(fmt::format("{}.ini", i),
                 fmt::format("[a]\nbackbone={0}.ini\n[b]\nbackbone={0}.ini\n", i - 1));
  }
  EXPECT_EQ(flat("[x]\nbackbone=2.ini\n"), "[leaf] [leaf_2] [leaf_3] [leaf_2_2]");
  EXPECT_TRUE(rejects("[x]\nbackbone=30.ini\n", {"more than 100000 layers"}));
}

TEST_F(Ini, AppliesOverrides) {
  Description description = read("[a.b/c]\nx=1\ny=2\n");
  for (const char* text : {"A.b/c.X=d.e=F", "a.b/c.y=", "new.k = 1"}) applyOverride(description, text);
  EXPECT_EQ(flatten(description), "[a.b/c] x=d.e=F [new] k=1");
  EXPECT_EQ(description[1].settings[0].origin.place, "--set new.k = 1");
  EXPECT_EQ(description[0].settings[0].origin.folder, "");
  for (const char* text : {"", "a.b", "epochs=0.5", "a.=1"}) {
    EXPECT_TRUE(refuses([&] { applyOverride(description, text); }, {"SECTION.KEY=VALUE"})) << text;
  }
}

TEST_F(Ini, OverridesReachBackbonesAndTheirLayers) {
  const std::string other = folder.write("other.ini", "[p]\n[q]\n").string();
  const std::string text = "[bb]\nbackbone=absent.ini\n";
  EXPECT_EQ(flat(text, {"q.trainable=true", "bb.trainable=false", "bb.backbone=" + other, "p.unit=3"}),
            "[p] trainable=false unit=3 [q] trainable=true");
  EXPECT_EQ(flat("[a]\n", {"bb.backbone=" + other}), "[a] [p] [q]");
  EXPECT_TRUE(refuses([&] { read(text, {"bb.backbone=" + other, "bb.unit=3"}); },
                      {"--set bb.unit=3", "no key 'unit'"}));
}

TEST_F(Ini, ReadsNntrainersOwnFiles) {
  const std::filesystem::path files = sharedDir() / "nntrainer" / "ini";
  if (!exists(files)) GTEST_SKIP() << "nntrainer's INI files are not at " << files;
  for (const auto& file : std::filesystem::directory_iterator(files)) {
    for (const Section& section : readIni(file.path()))
      EXPECT_NE(section.find("type"), nullptr) << section.origin.place;
  }
  EXPECT_EQ(flatten(readIni(files / "simple_fc_backbone.ini")), flatten(readIni(files / "simple_fc.ini")));
  EXPECT_EQ(readIni(files / "LogisticRegression.ini").at(0).settings.at(3).value, "cross");
}

}  // namespace
}  // namespace trestle::test
