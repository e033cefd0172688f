#include "benchmark/sweep.h"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <vector>

#include <ATen/Context.h>

#include "benchmark/dice.h"
#include "benchmark/measure.h"

namespace offgrid::bench {
namespace {

constexpr double kMostLoss = 1.1;  // of our time over libtorch's
constexpr double kMostJump = 1.5;  // beyond what the change of size explains

struct Family {
  std::string name;
  int share;  // of the draws
  Contest (*draw)(Dice&);
};

std::vector<Family> families_by_share() {
  const std::vector<Family> families{
      {"scatter", 8, draw_scatter},   {"graph", 3, draw_graph},
      {"geometry", 1, draw_geometry}, {"points", 3, draw_points},
      {"voxels", 1, draw_voxels},     {"sphere", 1, draw_sphere},
      {"weather", 1, draw_weather},   {"attention", 1, draw_attention},
      {"decoder", 1, draw_decoder}};
  std::vector<Family> repeated;
  for (const Family& family : families) {
    repeated.insert(repeated.end(), family.share, family);
  }
  return repeated;
}

// The higher of the two columns' ratios.
double worst_ratio(const Times& above, const Times& below) {
  return std::max(above.forward_ms / below.forward_ms,
                  above.train_ms.value_or(0) / below.train_ms.value_or(1));
}

std::string times_text(const Times& times) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(4) << times.forward_ms;
  if (times.train_ms.has_value()) {
    text << " / " << *times.train_ms;
  }
  return text.str();
}

class Findings {
 public:
  void add(double ratio, const std::string& text) { found_.emplace_back(ratio, text); }
  [[nodiscard]] int64_t size() const { return std::ssize(found_); }

  void print(const std::string& heading) {
    std::ranges::sort(found_, std::greater());
    std::cout << '\n' << heading << ": " << found_.size() << '\n';
    for (const auto& [ratio, text] : found_) {
      if (ratio > 0) {
        std::cout << std::fixed << std::setprecision(2) << ratio << "x ";
      }
      std::cout << text << '\n';
    }
  }

 private:
  std::vector<std::pair<double, std::string>> found_;
};

class Sweep {
 public:
  explicit Sweep(SweepOptions options) : options_(std::move(options)) {}

  void run_draw(const Family& family, uint64_t seed) {
    Dice dice(seed, options_.device);
    const auto label = [&] { return c10::str("seed ", seed, " ", family.name, " ", dice.name()); };
    try {
      const Contest contest = prepare(family, dice);
      Comparison times = compare(contest, /*with_rivals=*/true, Effort::kGlance);
      if (worst_ratio(times.ours, times.rival) > kMostLoss) {
        times = compare(contest, /*with_rivals=*/true, Effort::kSecondLook);
      }
      const std::string line = c10::str(label(), ": ", times_text(times.ours), " ms, and ",
                                        times.rival_names, " ", times_text(times.rival));
      std::cout << line << '\n' << std::flush;
      if (const double loss = worst_ratio(times.ours, times.rival); loss > kMostLoss) {
        losses_.add(loss, line);
      }
      check_against_rival(contest.checked_instead ? contest.checked_instead() : contest);
      for (const auto change : {Dice::Neighbour::kLarger, Dice::Neighbour::kRounder}) {
        if (Dice other = dice.neighbour(change); !other.repeats(dice)) {
          const Contest neighbour = prepare(family, other);
          look_for_jump(label(), contest, times.ours, neighbour, other, change);
        }
      }
    } catch (const c10::Error& error) {
      failures_.add(0, c10::str(label(), ": ", error.what_without_backtrace()));
    }
  }

  // Returns the number of failures.
  int64_t summarize() {
    losses_.print("Over 10% slower than libtorch");
    jumps_.print("Jumps between neighbouring sizes");
    failures_.print("Failed");
    return failures_.size();
  }

 private:
  [[nodiscard]] Contest prepare(const Family& family, Dice& dice) const {
    at::manual_seed(0);
    Contest contest = family.draw(dice);
    contest.hides_launches = !options_.counts_launches;
    return contest;
  }

  [[nodiscard]] Comparison compare(const Contest& contest, bool with_rivals, Effort effort) const {
    return compare_times(contest, options_.device, with_rivals, effort);
  }

  // Either neighbour has more work, so neither should be much faster. The larger one should not be
  // much slower than its size explains.
  void look_for_jump(const std::string& label, const Contest& contest, Times own,
                     const Contest& neighbour, const Dice& dice, Dice::Neighbour change) {
    Times other = compare(neighbour, /*with_rivals=*/false, Effort::kGlance).ours;
    const auto jump = [&] {
      const bool grows = change == Dice::Neighbour::kLarger;
      return std::max(worst_ratio(own, other), grows ? worst_ratio(other, own) / Dice::kGrowth : 0);
    };
    if (jump() > kMostJump) {
      own = compare(contest, /*with_rivals=*/false, Effort::kSecondLook).ours;
      other = compare(neighbour, /*with_rivals=*/false, Effort::kSecondLook).ours;
    }
    if (jump() > kMostJump) {
      jumps_.add(jump(), c10::str(label, ": ", times_text(own), " ms, and ", dice.name(), " ",
                                  times_text(other)));
    }
  }

  SweepOptions options_;
  Findings losses_;
  Findings jumps_;
  Findings failures_;
};

}  // namespace

int64_t sweep(const SweepOptions& options) {
  const std::vector<Family> families = families_by_share();
  TORCH_CHECK(options.family.empty() || std::ranges::count(families, options.family, &Family::name),
              "the sweep has no family '", options.family, "'");
  std::cout << options.draws << " draws on " << device_name(options.device)
            << ". Pairs are forward / forward and backward.\n";
  allow_tf32(false);
  Sweep state(options);
  uint64_t seed = options.seed;
  for (int64_t done = 0; done < options.draws; ++seed) {
    if (const Family family = Dice(~seed, options.device).one_of(families);
        options.family.empty() || family.name == options.family) {
      state.run_draw(family, seed);
      ++done;
    }
  }
  return state.summarize();
}

}  // namespace offgrid::bench
