#include "offgrid/io/node_dataset.h"

#include "offgrid/io/npy.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class NodeFiles : public testing::Test {
 protected:
  [[nodiscard]] io::NodeDataset linqs(const std::string& content, const std::string& cites) const {
    folder.write("papers.content", content);
    folder.write("papers.cites", cites);
    return io::read_node_dataset(folder.path());
  }

  [[nodiscard]] io::NodeDataset arrays(const std::string& edges,
                                       const Tensor& labels = at::tensor({7, -1, 2, 7})) const {
    io::write_npy(folder.path() / "features.npy", at::arange(8, at::kDouble).view({4, 2}));
    io::write_npy(folder.path() / "labels.npy", labels);
    folder.write("edges.csv", edges);
    return io::read_node_dataset(folder.path());
  }

  [[nodiscard]] io::EdgeList edge_list(
      const std::string& text, io::EdgeWeights weights = io::EdgeWeights::kIfPresent) const {
    folder.write("list.txt", text);
    return io::read_edge_list(folder.path() / "list.txt", 5, weights);
  }

  ScratchFolder folder;
};

TEST_F(NodeFiles, EdgeColumnsAreFoundByName) {
  for (const char* edges :
       {"weight,target,source\n0.5,1,0\n2,2,3\n", ",src,dst,w\n0,0,1,.5\n1,3,2,2\n",
        "Roads\n\nSource;Target;Type;Id;Label;Weight\n0;1;Directed;7;;0.5\n3;2;Directed;8;A1;"
        "2\n"}) {
    const io::EdgeList list = arrays(edges).edges;
    EXPECT_TRUE(holds(list.edge_index, {0, 3, 1, 2})) << edges;
    EXPECT_TRUE(holds(list.weight, {0.5, 2})) << edges;
  }
  const io::EdgeList unweighted = arrays("to,from,kind\n1,0,road\n").edges;
  EXPECT_TRUE(holds(unweighted.edge_index, {0, 1}));
  EXPECT_FALSE(unweighted.weight.defined());
}

TEST_F(NodeFiles, ReadsTheEdgeListsOfOtherTools) {
  for (const char* text :
       {"% sym weighted\n% 2 4 4\n1 2 2 1082040961\n3 4 1 1082155839\n",
        "1,2,2,2004-04-15\n3,4,1,2004-04-16\n", "u v time weight\n1 2 7 2\n3 4 8 1\n",
        "# weight target source\n2 2 1\n1 4 3\n", "01,02,2\n03,04,1\n",
        "1 2 {'weight': 2.0}\n3 4 {}\n", "1,2,\"{\"\"weight\"\": 2}\"\n3,4,{}\n",
        "1 2 {'note': \"a, 'weight': 9\", 'at': (1, 2), 'weight': 2}\n3 4 {'c': '#f00'}\n",
        "1 2 {'weight': np.float64(2.0)}\n3 4 {'weight': 1} # last\n"}) {
    EXPECT_TRUE(holds(edge_list(text).edge_index, {1, 3, 2, 4})) << text;
    EXPECT_TRUE(holds(edge_list(text).weight, {2, 1})) << text;
    EXPECT_FALSE(edge_list(text, io::EdgeWeights::kNone).weight.defined()) << text;
  }
  for (const char* text :
       {"1 2 {}\n3 4 {'colour': 'red'}\n", "source,target,time\n1,2,7\n3,4,8\n",
        "u v Timestamp\n1 2 7\n3 4 8\n", "# SRC TGT UNIXTS\n1 2 1082040961\n3 4 1082155839\n",
        "Source,Target,Type,Id\n1,2,Directed,0\n3,4,Directed,1\n"}) {
    EXPECT_TRUE(holds(edge_list(text).edge_index, {1, 3, 2, 4})) << text;
    EXPECT_FALSE(edge_list(text).weight.defined()) << text;
  }
}

TEST_F(NodeFiles, AColumnInDoubtIsLeftToTheCaller) {
  for (const char* text :
       {"1 2 1082040961\n3 4 1082155839\n", "from,cost,to\n1,1082040961,2\n3,1082155839,4\n"}) {
    EXPECT_TRUE(fails_with([&] { std::ignore = edge_list(text); }, {"list.txt", "kNone"}));
    EXPECT_TRUE(holds(edge_list(text, io::EdgeWeights::kNone).edge_index, {1, 3, 2, 4}));
    EXPECT_FALSE(edge_list(text, io::EdgeWeights::kNone).weight.defined());
    EXPECT_TRUE(holds(edge_list(text, io::EdgeWeights::kPresent).weight, {1082040961, 1082155839}));
  }
  EXPECT_TRUE(fails_with([&] { std::ignore = edge_list("1 2 friend\n"); }, {"'friend'", "kNone"}));
  EXPECT_TRUE(holds(edge_list("1 2 friend\n", io::EdgeWeights::kNone).edge_index, {1, 2}));
  EXPECT_TRUE(fails_with([&] { std::ignore = edge_list("1 2\n", io::EdgeWeights::kPresent); },
                         {"has no weights"}));
  EXPECT_TRUE(arrays("0 1 5\n").edges.weight.defined());
  EXPECT_FALSE(io::read_node_dataset(folder.path(), io::EdgeWeights::kNone).edges.weight.defined());
}

TEST_F(NodeFiles, CitationsOfAbsentPapersAreDroppedAndCounted) {
  for (const char* cites : {"a\tb\nghost\ta\n", "citing,cited\nb,a\na,ghost\n"}) {
    const io::NodeDataset data = linqs("a\t1\t0\tX\nb\t0\t1\tY\n", cites);
    EXPECT_EQ(data.features.size(0), 2);
    EXPECT_TRUE(holds(data.edges.edge_index, {1, 0}));
    EXPECT_EQ(data.dropped_edges, 1);
  }
  EXPECT_EQ(linqs("id,0,1,label\n\"#a\",1,0,\"X, Z\"\n", "\"#a\" \"#a\"\n").classes, Names{"X, Z"});
}

TEST_F(NodeFiles, LinqsReadsAlikeHoweverItIsSaved) {
  for (const auto& [content, cites] :
       {std::pair{"31\t0\t1\tRule Learning\nab7\t1\t0.5\tC#\n4\t0\t0\tRule Learning\n",
                  "31\tab7\n4\t31\n"},
        {"\xEF\xBB\xBFid,w1,w2,class\r\n31,0,1,\"Rule Learning\"\r\n\r\nab7,1,0.5,C#\r\n4,0,0,Rule "
         "Learning",
         "cited;citing\r\n31;ab7\r\n4;31"},
        {"# papers\n31  0 1 Rule Learning # first\n ab7 1 .5 C#\n4 0 0 Rule Learning \n",
         "31 ab7 \n\n4 31 # last\n"}}) {
    const io::NodeDataset data = linqs(content, cites);
    EXPECT_EQ(data.name, "papers");
    EXPECT_TRUE(
        same(data.features, at::tensor({0.0, 1.0, 1.0, 0.5, 0.0, 0.0}, at::kFloat).view({3, 2})));
    EXPECT_EQ(data.classes, (Names{"C#", "Rule Learning"}));
    EXPECT_TRUE(holds(data.labels, {1, 0, 1}));
    EXPECT_TRUE(holds(data.edges.edge_index, {1, 0, 0, 2}));
    EXPECT_FALSE(data.train.defined());
    EXPECT_EQ(data.dropped_edges, 0);
  }
}

TEST_F(NodeFiles, LinqsErrorsNameTheLine) {
  const auto expect_error = [&](const char* content, const char* cites, const Names& message) {
    EXPECT_TRUE(fails_with([&] { std::ignore = linqs(content, cites); }, message));
  };
  expect_error("1 0 a\n2 1 b\n", "1,2\n\n2,#N/A\n",
               {"papers.cites, line 3", "'#N/A' is not an id"});
  expect_error("#1 0 a\n2 1 b\n", "2 2\n", {"line 1", "may be a row or a comment"});
  expect_error("p n/a 0 a\n2 1 0 b\n", "2 2\n", {"line 1", "'n/a' is not a number"});
  expect_error("1 0 a\n2 1 b\n", "8 9\n", {"papers.cites", "no edges between the ids"});
  expect_error("1 0 a\n2 1 b\n", "1 2 1\n", {"line 1", "found 3 fields"});
  expect_error("1 0 a\n1 1 b\n", "1 1\n", {"papers.content, line 2", "already on line 1"});
  expect_error("1 0 0 a\n2 1 b\n", "1 2\n", {"line 2", "has 1 features, but line 1 has 2"});
  expect_error("1,0,0,0,a\n2,1,x,0,b\n", "1 2\n", {"line 2", "'x' is not a number"});
  expect_error("1,0,0,a\n2,1,,b\n", "1 2\n", {"line 2", "'' is not a number"});
  expect_error("1 0 a\n2 nan b\n", "1 2\n", {"line 2", "not a finite"});
  expect_error("1 0 a\n2 1 b\n", "1 2\n#N/A\t1\n", {"line 2", "failed cell"});
  expect_error("", "1 2\n", {"lists no nodes"});
}

TEST_F(NodeFiles, ArraysComeWithAnEdgeListAndASplit) {
  folder.write("train_index.txt", "3\n");
  folder.write("val_index.txt", "2\n");
  folder.write("test_index.txt", "node\n0\n");
  const io::NodeDataset data = arrays("source,target,weight\n0,1,0.5\n3,3,2\n");
  EXPECT_TRUE(io::is_node_dataset(folder.path()));
  EXPECT_EQ(data.classes, (Names{"2", "7"}));
  EXPECT_TRUE(holds(data.labels, {1, -1, 0, 1}));
  EXPECT_TRUE(holds(data.edges.edge_index, {0, 3, 1, 3}));
  EXPECT_TRUE(holds(data.edges.weight, {0.5, 2}));
  EXPECT_TRUE(holds(at::cat({data.train, data.validation, data.test}), {3, 2, 0}));

  folder.write("test_index.txt", "0\n3\n");
  EXPECT_TRUE(fails_with([&] { std::ignore = arrays("0 1"); },
                         {"test_index.txt, line 2", "already in train_index.txt"}));
  folder.write("test_index.txt", "1\n");
  EXPECT_TRUE(fails_with([&] { std::ignore = arrays("0 1"); }, {"node 1 has no label"}));
}

TEST_F(NodeFiles, ArrayErrorsNameTheCause) {
  const auto expect_error = [&](const std::string& edges, const Tensor& labels,
                                const Names& message) {
    EXPECT_TRUE(fails_with([&] { std::ignore = arrays(edges, labels); }, message));
  };
  const Tensor good = at::arange(4);
  expect_error("0,1\n# next\n2,1234567\n", good,
               {"edges.csv, line 3", "node 1234567 does not exist", "4 nodes"});
  expect_error("0,1.5\n", good, {"line 1", "node 1.5"});
  expect_error(",a,b\n0,1,2\n", good, {"row numbers"});
  expect_error("source,target,cost\n0,1,2\n", good, {"'cost' may hold weights"});
  expect_error("source target weight\n0 1\n", good, {"line 2", "for each name"});
  for (const std::string header :
       {"id,a,b", "head,relation,tail", "h,r,t", "weight,u,v", "row,u,v", "frame,node1,node2"}) {
    expect_error(header + "\n0,1,2\n", good, {"must name the 'source'"});
  }
  expect_error("0 1 0\n1 2 1082040961\n2 3 1082040999\n", good, {"looks like times"});
  expect_error("n,a,b,c\n0,1,2,3\n", good, {"must name the 'source'"});
  expect_error("0\n", good, {"line 1", "found 1 value"});
  expect_error("0,1,2,05\n", good, {"a comma inside a number"});
  expect_error("0 1 2\n1 2 n/a\n", good, {"line 2", "'n/a' is not a number"});
  expect_error("0 1 {'weight': 'high'}\n", good, {"line 1", "'high' is not a number"});
  expect_error("0 1 {'weight': 2,5}\n", good, {"line 1", "'2,5' is not a number"});
  expect_error("%%MatrixMarket matrix coordinate\n3 3 1\n1 2 1\n", good, {"Matrix Market"});
  expect_error("0,1\n", at::arange(5), {"labels.npy", "each of the 4 nodes"});
  expect_error("0,1\n", good * 0.5, {"labels.npy", "whole numbers"});
}

TEST(Cora, HasItsPublishedSizes) {
  const std::string root = environment("OFFGRID_DATA_DIR");
  if (root.empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR";
  }
  const io::NodeDataset data = io::read_node_dataset(root + "/cora");
  EXPECT_EQ(data.features.sizes(), at::IntArrayRef({2708, 1433}));
  EXPECT_EQ(data.features.sum().item<double>(), 49'216);
  EXPECT_EQ(data.edges.edge_index.size(1), 5429);
  EXPECT_TRUE(holds(data.labels.bincount(), {298, 418, 818, 426, 217, 180, 351}));
}

}  // namespace
}  // namespace offgrid::test
