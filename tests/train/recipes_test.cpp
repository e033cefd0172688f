// The recipes of docs/training.md that are not C++ programs, each read from the page itself.
#include <thread>

#include <torch/nn/modules/linear.h>

#include "offgrid/nn/attention.h"
#include "offgrid/nn/graph.h"
#include "offgrid/nn/points.h"
#include "offgrid/nn/sphere.h"
#include "offgrid/train/data_parallel.h"
#include "offgrid/train/weights.h"

#include "support/process.h"
#include "support/testing.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;

class Recipes : public testing::Test {
 protected:
  // The page's text from the first `start` after `heading` to the next `end`, without either.
  static std::string quoted(const std::string& heading, const std::string& start,
                            const std::string& end) {
    const std::string page = read_all(OFFGRID_SOURCE_DIR "/docs/training.md");
    const size_t found = page.find(start, page.find(heading));
    TORCH_CHECK(found != std::string::npos, "the page has no ", start, " after ", heading);
    const size_t first = found + start.size();
    return page.substr(first, page.find(end, first) - first);
  }

  static std::string prefix_for(const std::string& peer) {
    return quoted("| " + peer + " |", "`\"", "\"`");
  }

  static void expect_loaded(torch::nn::Module& layer, const fs::path& path,
                            const std::string& prefix) {
    train::load_weights(layer, path, {.prefix = prefix});
    const train::NamedTensors stored = io::read_safetensors(path).tensors;
    ASSERT_FALSE(layer.parameters().empty());
    for (const auto& [name, tensor] : train::state_dict(layer)) {
      EXPECT_TRUE(same(tensor, stored.at(prefix + name))) << name;
    }
  }

  // A whole model's file, in which one layer has the state that the peer saved in a reference file.
  void expect_layer_loads(const std::string& peer, const std::string& reference,
                          torch::nn::Module& layer) const {
    io::TensorFile whole{.tensors = {{"head.weight", at::ones({1})}}};
    for (const auto& [name, tensor] :
         io::read_safetensors(OFFGRID_SOURCE_DIR "/tests/reference/" + reference).tensors) {
      if (name.starts_with("param.")) {
        whole.tensors[prefix_for(peer) + name.substr(name.find('.') + 1)] = tensor;
      }
    }
    io::write_safetensors(folder.path() / "w.safetensors", whole);
    expect_loaded(layer, folder.path() / "w.safetensors", prefix_for(peer));
  }

  void write_script(const std::string& name, const std::string& lines) const {
    folder.write(name, "#!/bin/sh\n" + lines + "\n");
    fs::permissions(folder.path() / name, fs::perms::owner_all);
  }

  [[nodiscard]] bool succeeds(const std::string& command) const {
    return Process(folder.path(), "probe", command).wait() == 0;
  }

  // Runs the lines with the test below as ./my_trainer, and with the scratch folder's commands.
  void expect_world_of(int size, const std::string& lines) const {
    write_script("my_trainer", c10::str("exec '", fs::canonical("/proc/self/exe").string(),
                                        "' --gtest_filter=Recipes.JoinTheWorldOfTheEnvironment"));
    write_script("launch", "PATH=$PWD:$PATH\n" + lines);
    Process launch(folder.path(), "launch", "-u GTEST_TOTAL_SHARDS -u GTEST_SHARD_INDEX ./launch");
    ASSERT_EQ(launch.wait(), 0) << launch.output() << launch.errors();
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_TRUE(fs::exists(folder.path() / c10::str("rank ", rank, " of ", size)));
    }
  }

  ScratchFolder folder;
};

TEST_F(Recipes, LoadOneLayerOfAPeersModel) {
  expect_layer_loads("PyG", "scatter/gcn_conv_0.safetensors", *nn::GCNConv(6, 5));
  expect_layer_loads("OpenPCDet", "points/feature_propagation_stack_eval.safetensors",
                     *nn::FeaturePropagation(nn::SharedMlpOptions(std::vector<int64_t>{9, 12, 8})));
  expect_layer_loads(
      "torch-harmonics", "sphere/conv_00_piecewise_nodal.safetensors",
      *nn::DiscreteContinuousConvS2(nn::DiscreteContinuousConvS2Options(3, 4, {9, 16}, {9, 16})));
}

TEST_F(Recipes, LoadHuggingFacesEncoderOrALayerOfIt) {
  const fs::path model = OFFGRID_SOURCE_DIR "/tests/data/weights/hf_sharded";
  const auto options = nn::MraOptions()
                           .hidden_size(64)
                           .num_attention_heads(2)
                           .intermediate_size(128)
                           .num_hidden_layers(2);
  const std::string prefix = prefix_for("Hugging Face MRA");
  EXPECT_EQ(quoted("pretrained_encoder", "prefix = \"", "\""), prefix);
  expect_loaded(*nn::MraEncoder(options), model, prefix);
  expect_loaded(*nn::MraLayer(options), model / "model.safetensors.index.json",
                prefix + "layer.1.");
  for (const train::LoadOptions& wrong :
       {train::LoadOptions(), train::LoadOptions{.rename = {{prefix, ""}}}}) {
    EXPECT_TRUE(fails_with([&] { train::load_weights(*nn::MraEncoder(options), model, wrong); },
                           {"With prefix = \"" + prefix + "\""}));
  }
}

TEST_F(Recipes, ExchangeWeightsWithPython) {
  if (!succeeds("python3 -c 'import safetensors.torch'")) {
    GTEST_SKIP() << "needs python3 with torch and safetensors";
  }
  const std::string lines = quoted("## Weights", "```python\n", "```");
  const size_t second = lines.find('\n') + 1;
  folder.write("exchange.py", "import safetensors.torch, torch\nmodule = torch.nn.Linear(3, 2)\n" +
                                  lines.substr(second) + "module.weight.data *= 2\n" +
                                  lines.substr(0, second));
  torch::nn::Linear layer(3, 2);
  const Tensor doubled = 2 * layer->weight;
  train::save_weights(*layer, folder.path() / "w.safetensors");
  ASSERT_TRUE(succeeds("python3 exchange.py")) << read_all(folder.path() / "probe.err");
  train::load_weights(*layer, folder.path() / "w.safetensors");
  EXPECT_TRUE(same(layer->weight, doubled));
}

// Alone unless a launcher runs it. It joins twice, and rank 0 is late.
TEST_F(Recipes, JoinTheWorldOfTheEnvironment) {
  for (int meeting = 0; meeting < 2; ++meeting) {
    const train::DataParallel world(train::Rendezvous::from_environment(), at::kCPU);
    ASSERT_TRUE(holds(world.sum(world.share(at::arange(5)).sum()), {10}));
    if (world.size() > 1 && meeting == 1) {
      fs::create_directory(c10::str("rank ", world.rank(), " of ", world.size()));
    } else if (world.size() > 1 && world.rank() == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
  }
}

class Launchers : public Recipes {
 protected:
  void SetUp() override { require_gloo(); }
};

TEST_F(Launchers, Torchrun) {
  if (!succeeds("sh -c 'command -v torchrun'")) {
    GTEST_SKIP() << "needs torchrun";
  }
  expect_world_of(4, c10::str("export PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=", free_port(),
                              "\n", quoted("## Several processes", "```sh\n", "\n")));
}

TEST_F(Launchers, SlurmWithStandInsForItsCommands) {
  write_script("scontrol", "echo 127.0.0.1");
  write_script("srun", R"(export SLURM_NTASKS=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!)");
  std::string lines = quoted("## Several processes", "# In a Slurm script:\n", "```");
  expect_world_of(2, lines.replace(lines.find("29500"), 5, std::to_string(free_port())));
}

}  // namespace
}  // namespace offgrid::test
