#include "offgrid/io/tu_dataset.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

// Two graphs: nodes 1-2 and nodes 3-4.
class TuFolder : public testing::Test {
 protected:
  TuFolder() { restore(); }

  void restore() const {
    write("A", "1, 2\n2, 1\n4, 3\n");
    write("graph_indicator", "1\n1\n2\n2\n");
    write("graph_labels", "-1\n1\n");
    write("node_attributes", "0.5, 1\n-2e1, 2\n 3.25, 3\n4, 4\n");
  }
  void write(const std::string& part, const std::string& text) const {
    folder.write("TOY_" + part + ".txt", text);
  }
  [[nodiscard]] io::TuDataset read() const { return io::read_tu_dataset(folder.path()); }

  void expect_refused(const std::string& part, const std::string& text,
                      std::vector<std::string> fragments) const {
    write(part, text);
    fragments.push_back("TOY_" + part + ".txt");
    EXPECT_TRUE(fails_with([&] { std::ignore = read(); }, fragments)) << text;
    restore();
  }

  ScratchFolder folder;
};

TEST_F(TuFolder, ReadsEveryPart) {
  write("edge_labels", "7\n7\n9\n");
  const io::TuDataset data = read();
  EXPECT_EQ(data.name, "TOY");
  EXPECT_TRUE(holds(data.edge_index, {0, 1, 3, 1, 0, 2}));
  EXPECT_TRUE(holds(data.graph_of_node, {0, 0, 1, 1}));
  EXPECT_TRUE(holds(data.graph_labels, {-1, 1}));
  EXPECT_TRUE(holds(data.node_attributes, {0.5, 1, -20, 2, 3.25, 3, 4, 4}));
  EXPECT_TRUE(holds(data.edge_labels, {7, 7, 9}));
  EXPECT_FALSE(data.node_labels.defined());
}

TEST_F(TuFolder, ReadsRegressionTargetsWithOrWithoutLabels) {
  EXPECT_FALSE(read().graph_attributes.defined());
  expect_refused("graph_attributes", "1\n", {"has 1 rows", "has 2"});
  write("graph_attributes", "0.25, 3\n-1.5, 4\n");
  EXPECT_TRUE(holds(read().graph_labels, {-1, 1}));
  EXPECT_TRUE(holds(read().graph_attributes.select(1, 1), {3, 4}));

  std::filesystem::remove(folder.path() / "TOY_graph_labels.txt");
  write("graph_attributes", "0.25\n-1.5\n");
  EXPECT_FALSE(read().graph_labels.defined());
  EXPECT_TRUE(same(read().graph_attributes, at::tensor({0.25F, -1.5F}).view({2, 1})));
  expect_refused("graph_attributes", "1\n2\n3\n", {"graph 3 has attributes, but no node"});
}

TEST_F(TuFolder, ReadsFilesAsPeopleSaveThem) {
  folder.write("._TOY_A.txt", "resource fork");
  for (const char* text :
       {"\uFEFF1,2\r\n2,1\r\n4,3\r\n", "1,2\r2,1\r4,3", "1\t2\n2\t1\n4\t3\n\n\n",
        "  1   2\n\n2 1 \n4 3", "1;2;;\n;;;\n2;1;;\n4;3;;\n", "# edges\n1, 2 #first!\n2, 1\n4, 3\n",
        "from,to\n1,2\n2,1\n4,3\n", "\"1\",\"2\"\n+2,1.0\n4e0,3\n"}) {
    write("A", text);
    EXPECT_TRUE(holds(read().edge_index, {0, 1, 3, 1, 0, 2})) << text;
  }
}

TEST_F(TuFolder, NamesTheLineAndTheCause) {
  expect_refused("A", "1, 2\n\n2, x\n", {"line 3", "'x' is not a number"});
  expect_refused("A", "1, 2\n2\n", {"line 2", "has 1 values, but line 1 has 2"});
  expect_refused("A", "#N/A, 2\n2, 1\n", {"line 1", "'#N/A' is not a number"});
  expect_refused("A", "#REF!,#REF!\n2,1\n", {"line 1", "'#REF!' is not a number"});
  expect_refused("A", "", {"no edges"});
  expect_refused("A", "1, 2, 3\n", {"line 1", "two nodes of an edge"});
  expect_refused("A", "1, 2\n0, 1\n", {"line 2", "node 0 does not exist", "count from 1"});
  expect_refused("A", "1, 5\n", {"line 1", "node 5 does not exist", "lists 4 nodes"});
  expect_refused("A", "1, 2.5\n", {"line 1", "2.5 is not a whole number"});
  expect_refused("A", "1, 2\n2, 3\n", {"line 2", "node 2 of graph 1 to node 3 of graph 2"});
  expect_refused("A",
                 std::string("\xFF\xFE"
                             "1\0,\0",
                             6),
                 {"UTF-8"});
  expect_refused("graph_indicator", "1\n1\n2\n3\n", {"line 4", "graph 3 does not exist"});
  expect_refused("graph_labels", "1\n2\n1\n", {"line 3", "graph 3 has a label, but no node"});
  expect_refused("graph_labels", "\n", {"no graphs"});
  expect_refused("node_attributes", "1\n2\n3\n", {"has 3 rows", "has 4"});
  expect_refused("node_attributes", "1\nnan\n3\n4\n", {"line 2", "not a finite"});
  expect_refused("node_attributes", "1,5;2\n", {"line 1", "1234.5"});
  expect_refused("node_attributes", "23,000000\n", {"line 1", "1234.5"});
}

TEST_F(TuFolder, NamesWhatIsMissing) {
  EXPECT_TRUE(fails_with([&] { io::read_tu_dataset(folder.path() / "nowhere"); },
                         {"nowhere", "No such file"}));
  std::filesystem::remove(folder.path() / "TOY_graph_labels.txt");
  EXPECT_TRUE(fails_with([&] { std::ignore = read(); }, {"TOY_graph_labels.txt", "No such file"}));
  folder.write("OTHER_A.txt", "");
  EXPECT_TRUE(fails_with([&] { std::ignore = read(); }, {"several data sets (OTHER, TOY)"}));
  EXPECT_TRUE(
      fails_with([] { io::read_tu_dataset(ScratchFolder().path()); }, {"no file NAME_A.txt"}));
}

}  // namespace
}  // namespace offgrid::test
