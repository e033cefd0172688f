#include <nlohmann/json.hpp>

#include "offgrid/io/text_file.h"

#include "support/program_test.h"

namespace offgrid::test {
namespace {

class TrainText : public ProgramTest {
 protected:
  TrainText() : ProgramTest("train_text") {}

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

TEST_P(TrainText, ExplainsBadInput) {
  folder.write("latin.txt", "plain words\nna\xEFve words\n");
  folder.write("empty.txt", "");
  expect_failure("--data latin.txt", "latin.txt, line 2: is not UTF-8");
  expect_failure("--data empty.txt", "has 0 characters");
  expect_failure("--attention linear", "--attention must be mra, window or dense");
}

}  // namespace
}  // namespace offgrid::test
