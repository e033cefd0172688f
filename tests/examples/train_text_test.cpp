#include "offgrid/io/text_file.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class TrainText : public TrainerTest {
 protected:
  TrainText() : TrainerTest("train_text") {}

  [[nodiscard]] nlohmann::json result() const { return nlohmann::json::parse(text_of("run.out")); }
};
OFFGRID_ON_EACH_DEVICE(TrainText);

TEST_P(TrainText, LearnsGeneratedTextAndDrawsItsBlocks) {
  ASSERT_EQ(run("--length 256 --hidden 64 --layers 2 --epochs 3 --out result"), 0)
      << text_of("run.err");
  EXPECT_GT(result().at("test_accuracy"), 0.4);  // always guessing a space gives 0.14
  EXPECT_NE(text_of("run.err").find("Filled in:"), std::string::npos);
  EXPECT_NE(text_of("result/blocks.svg").find("M7 7h1v1h-1z"), std::string::npos);
}

TEST_P(TrainText, ReadsCharactersOfAnyLengthWithEachAttention) {
  folder.write("short.txt", "\xEF\xBB\xBFna\xC3\xAFve\r\n\xE2\x82\xAC nave\r\nvan");
  EXPECT_EQ(io::read_text(folder.path() / "short.txt"), "na\xC3\xAFve\n\xE2\x82\xAC nave\nvan\n");
  for (const std::string attention : {"window", "dense"}) {
    ASSERT_EQ(run("--data short.txt --hidden 32 --layers 1 --epochs 1 --attention " + attention), 0)
        << text_of("run.err");
    EXPECT_EQ(result().at("characters"), 8);
  }
}

TEST_P(TrainText, KeepsItsVocabularyOnOtherText) {
  const auto write = [&](const char* name, const std::string& line) {
    std::string text;
    for (int i = 0; i < 200; ++i) {
      text += line;
    }
    folder.write(name, text);
  };
  write("first.txt", "zzzzzzzzzzzzzzzzzzab");
  succeed("--data first.txt --length 32 --hidden 16 --layers 1 --epochs 1 --out first");
  const std::string weights = " --weights first/model.safetensors --out second";

  expect_failure("--epochs 1" + weights, "not on generated data. Pass --data");

  // Here z would be the second token, and not the fourth.
  write("fewer.txt", "zzzzzzzzzz");
  const nlohmann::json tested = result_of("--data fewer.txt --epochs 0" + weights);
  EXPECT_GT(tested.at("test_accuracy"), 0.95);
  EXPECT_EQ(tested.at("length"), 32);

  write("more.txt", "zzzzzzzzz!");
  EXPECT_EQ(result_of("--data more.txt --epochs 1" + weights).at("unknown_characters"), 200);
  EXPECT_EQ(config_in("second").at("characters"), config_in("first").at("characters"));
  write("other.txt", "0123");
  expect_failure("--data other.txt" + weights, "are not in the vocabulary");

  // The same length and characters, under the same name.
  std::filesystem::rename(folder.path() / "first.txt", folder.path() / "moved.txt");
  write("first.txt", "zzzzzzzzzzzzzzzzzzba");
  expect_failure("--data first.txt --resume first", "was trained on other data");
  EXPECT_EQ(result_of("--data moved.txt --resume first --epochs 2").at("epochs"), 2);
}

TEST_P(TrainText, LearnsTheNextCharacterWithEachAttention) {
  for (const std::string attention : {"window", "nsa", "moba", "dense"}) {
    const nlohmann::json trained =
        result_of(c10::str("--task causal --length 200 --window 30 --blocks-per-row 3 --hidden 32 ",
                           "--layers 1 --epochs 1 --out ", attention, " --attention ", attention));
    EXPECT_LT(trained.at("test_loss"), 1.2)
        << attention;  // the characters' frequencies alone give 3
    EXPECT_TRUE(said("Continued:"));
  }
  const nlohmann::json trained = result();
  EXPECT_EQ(result_of("--epochs 0 --weights dense/model.safetensors").at("test_loss"),
            trained.at("test_loss"));
}

TEST_P(TrainText, ExplainsBadInput) {
  expect_failure("--task causal --attention mra", "must be window, nsa, moba or dense");
  expect_failure("--window 9", "--window is for --task causal");
  folder.write("latin.txt", "plain words\nna\xEFve words\n");
  folder.write("empty.txt", "");
  expect_failure("--data latin.txt", "latin.txt, line 2: is not UTF-8");
  expect_failure("--data empty.txt", "has 0 characters");
  expect_failure("--attention linear", "--attention must be mra, window or dense");
}

}  // namespace
}  // namespace offgrid::test
