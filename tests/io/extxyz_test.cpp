#include "offgrid/io/extxyz.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class ExtendedXyz : public testing::Test {
 protected:
  [[nodiscard]] std::vector<io::XyzFrame> read(const std::string& text,
                                               const io::XyzKeys& keys = {}) const {
    folder.write("a.xyz", text);
    return io::read_extxyz(folder.path() / "a.xyz", keys);
  }
  [[nodiscard]] io::XyzFrame with_comment(const std::string& comment) const {
    return read("1\n" + comment + "\nH 0 0 0\n").front();
  }
  void expect_refusal(const std::string& text, const Names& fragments,
                      const io::XyzKeys& keys = {}) const {
    EXPECT_TRUE(fails_with([&] { static_cast<void>(read(text, keys)); }, fragments)) << text;
  }

  ScratchFolder folder;
};

TEST_F(ExtendedXyz, ReadsFilesAsPeopleSaveThem) {
  const auto frames = read(
      "\xEF\xBB\xBF 2 \r\nthe lowest energy, 5\" wide\r\nCL 1.5D0 0 +2\r\n8\t0 0 "
      "1\r\n\r\n\r\n0\r\n\r\n1\r\n\"open\r\nh 0 0 0");
  ASSERT_EQ(frames.size(), 3);
  EXPECT_TRUE(holds(frames[0].z, {17, 8}));
  EXPECT_TRUE(holds(frames[0].pos, {1.5, 0, 2, 0, 0, 1}));
  EXPECT_FALSE(frames[0].energy.defined() || frames[0].pbc.any().item<bool>());
  EXPECT_EQ(frames[1].pos.sizes(), (at::IntArrayRef{0, 3}));
  EXPECT_EQ(frames[2].text.at("comment"), "\"open");
}

TEST_F(ExtendedXyz, ReadsAPlainFileWithABannerAndMoreColumns) {
  const io::XyzFrame frame = read("1\n==== frame 1 [a ====\nH 1 2 3 0.4\n").front();
  EXPECT_TRUE(holds(frame.pos, {1, 2, 3}));
  EXPECT_EQ(frame.text.at("comment"), "==== frame 1 [a ====");
  expect_refusal("1\nProperties=species:S:1:pos:R:3\nH 1 2 3 0.4\n", {"has 5 values"});
}

TEST_F(ExtendedXyz, WritesNoLabelThatWasCleared) {
  io::XyzFrame frame = read(
                           "1\nProperties=species:S:1:pos:R:3:forces:R:3 energy=1 "
                           "stress=\"1 2 3 4 5 6\"\nH 0 0 0 1 1 1\n")
                           .front();
  frame.energy = frame.forces = frame.stress = Tensor();
  io::write_extxyz(folder.path() / "b.xyz", {frame});
  frame = io::read_extxyz(folder.path() / "b.xyz").front();
  EXPECT_FALSE(frame.energy.defined() || frame.forces.defined() || frame.stress.defined());
}

TEST_F(ExtendedXyz, TypesEveryKindOfValue) {
  const io::XyzFrame frame = with_comment(
      R"(a="" energy = 3.5 b={1, 2} c=[[1,2],[3,4.5]] d='T false' e="say \"hi\"" f "g h"=3d10 stress="1 2 3 4 5 6" virial="1 2 3 4 5 6 7 8 9" pbc=T)");
  EXPECT_EQ(frame.text,
            (std::map<std::string, std::string>{{"a", ""}, {"e", "say \"hi\""}, {"g h", "3d10"}}));
  EXPECT_TRUE(holds(frame.energy, {3.5}));
  EXPECT_TRUE(same(frame.info.at("b"), at::tensor({1L, 2L})));
  EXPECT_TRUE(same(frame.info.at("c"), at::tensor({1.0, 2.0, 3.0, 4.5}).view({2, 2})));
  EXPECT_TRUE(holds(frame.info.at("d"), {1, 0}));
  EXPECT_TRUE(frame.info.at("f").item<bool>());
  EXPECT_TRUE(holds(frame.stress, {1, 6, 5, 6, 2, 4, 5, 4, 3}));
  EXPECT_TRUE(holds(frame.info.at("virial"), {1, 4, 7, 2, 5, 8, 3, 6, 9}));
  EXPECT_TRUE(holds(frame.pbc, {1, 1, 1}));
}

TEST_F(ExtendedXyz, WritesBackAllThatItRead) {
  const io::XyzFrame frame =
      read(
          "2\n"
          R"(Properties=Z:I:1:pos:R:3:fixed:L:1:site:S:2 "a=b"="x\\ \"y\"" virial="1 2 3 4 5 6 7 8 9.5" energy=0.1 Lattice="1 0 0 0 2 0 0 0 1e-9")"
          "\n6 0 0 0 true a b\n1 1 1 1 F c d\n")
          .front();
  EXPECT_TRUE(holds(frame.arrays.at("fixed"), {1, 0}));
  io::write_extxyz(folder.path() / "b.xyz", {frame, frame});
  const io::XyzFrame again = io::read_extxyz(folder.path() / "b.xyz").at(1);
  EXPECT_EQ(again.text, frame.text);
  EXPECT_EQ(again.labels.at("site"), (Names{"a", "b", "c", "d"}));
  for (const auto member : {&io::XyzFrame::z, &io::XyzFrame::pos, &io::XyzFrame::cell,
                            &io::XyzFrame::pbc, &io::XyzFrame::energy}) {
    EXPECT_TRUE(same(again.*member, frame.*member));
  }
  EXPECT_TRUE(same(again.info.at("virial"), frame.info.at("virial")));
  EXPECT_TRUE(same(again.arrays.at("fixed"), frame.arrays.at("fixed")));

  io::XyzFrame bad = frame;
  bad.text["note"] = "two\nlines";
  EXPECT_TRUE(fails_with([&] { io::write_extxyz(folder.path() / "b.xyz", {bad}); }, {"one line"}));
  EXPECT_EQ(io::read_extxyz(folder.path() / "b.xyz").size(), 2);
}

TEST_F(ExtendedXyz, NamesTheLineOfAMalformedFrame) {
  expect_refusal("", {"no frames"});
  expect_refusal("1\n\nH 0 0 0\nH 0 0 1\n", {"line 4", "frame 2", "number of atoms"});
  expect_refusal("99999999999\n\nH 0 0 0\n", {"line 3", "ends after 1 of"});
  expect_refusal("2\n\nH 0 0 0\n1\n\nH 0 0 0\n", {"line 4", "has 1 values", "4"});
  expect_refusal("1\n\nH 0 0 1,5\n", {"line 3", "'1,5'", "'pos'"});
  expect_refusal("2\n\nH 0 0 0\nQq 0 0 0\n", {"line 4", "'Qq'", "not an element"});
  expect_refusal("1\nLattice=\"1 2 3\"\nH 0 0 0\n", {"line 2", "9 numbers"});
  expect_refusal("1\nLattice=\"1 2 3 energy=2\nH 0 0 0\n", {"line 2", "'Lattice'", "not closed"});
  expect_refusal("1\nenergy=1 energy=2\nH 0 0 0\n", {"'energy' has two values"});
  expect_refusal("1\nenergy=-1,5\nH 0 0 0\n", {"'energy'", "shape"});
  expect_refusal("1\npbc=\"T T\"\nH 0 0 0\n", {"pbc"});
  expect_refusal("1\nProperties=species:S:1:pos:Q:3\nH 0 0 0\n", {"'pos'", "R, I, L or S"});
  expect_refusal("1\nREF_energy=1\nH 0 0 0\n", {"no key 'energy'", "'REF_energy'"},
                 {.energy = "energy"});
}

}  // namespace
}  // namespace offgrid::test
