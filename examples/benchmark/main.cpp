// Times each op through the public API, beside plain libtorch and the device's peak rates.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <torch/utils.h>

#include "offgrid/runtime.h"

#include "benchmark/report.h"
#include "benchmark/sweep.h"
#include "common/command_line.h"

namespace offgrid::bench {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("offgrid_bench", "Times offgrid's ops against plain libtorch.");
  const auto text = [] { return cxxopts::value<std::string>()->default_value(""); };
  options.add_options(
      "", {{"family", "Only this family's rows", text(), "NAME"},
           {"filter", "Only rows whose family,workload,op,dtype contains this", text(), "TEXT"},
           {"csv", "Write the times to this file", text(), "FILE"},
           {"bars", "Fail unless an H100 meets the bars in this file", text(), "FILE"},
           {"threads", "CPU threads; 0 leaves libtorch's choice", examples::number_value("0"), "N"},
           {"scale", "Multiply each workload's size by this", examples::number_value("1"), "X"},
           {"odd", "Use sizes just off the round ones, and ragged batches"},
           {"no-tf32", "Run the tf32 rows with float32 accuracy"},
           {"small-shared", "Keep each block within 99 KB of shared memory, as on RTX cards"},
           {"no-rivals", "Neither time libtorch nor check against it"},
           {"sweep", "Time this many random problems in place of the rows",
            examples::number_value("0"), "N"},
           {"seed", "Of the sweep's first problem", examples::number_value("0"), "N"},
           {"count-launches", "Start the sweep's clock on an idle GPU"}});
  return options;
}

int run_rows(const cxxopts::ParseResult& arguments) {
  const auto text = [&](const char* name) { return arguments[name].as<std::string>(); };
  const at::Device device = examples::chosen_device(arguments);
  const c10::DeviceGuard guard(device);
  if (const int64_t threads = examples::integer_option(arguments, "threads", 0); threads > 0) {
    at::set_num_threads(static_cast<int>(threads));
  }

  set_small_shared_memory(arguments.count("small-shared") > 0);

  if (const int64_t draws = examples::integer_option(arguments, "sweep", 0); draws > 0) {
    for (const char* name : {"filter", "csv", "scale", "odd", "no-rivals"}) {
      TORCH_CHECK(arguments.count(name) == 0, "--", name, " does not go with --sweep");
    }
    const int64_t failures =
        sweep({.device = device,
               .draws = draws,
               .seed = static_cast<uint64_t>(examples::integer_option(arguments, "seed", 0)),
               .family = text("family"),
               .counts_launches = arguments.count("count-launches") > 0});
    TORCH_CHECK(failures == 0, failures, " draws failed");
    return EXIT_SUCCESS;
  }

  std::vector<Row> rows = scatter_rows();
  std::ranges::move(graph_rows(), std::back_inserter(rows));
  std::ranges::move(geometry_rows(), std::back_inserter(rows));
  std::ranges::move(point_op_rows(), std::back_inserter(rows));
  std::ranges::move(point_layer_rows(), std::back_inserter(rows));
  std::ranges::move(voxel_rows(), std::back_inserter(rows));
  std::ranges::move(sphere_rows(), std::back_inserter(rows));
  std::ranges::move(weather_rows(), std::back_inserter(rows));
  std::ranges::move(attention_rows(), std::back_inserter(rows));
  std::ranges::move(decoder_attention_rows(), std::back_inserter(rows));
  std::ranges::move(decoder_network_rows(), std::back_inserter(rows));
  std::ranges::move(skewed_rows(), std::back_inserter(rows));
  for (const auto shape_rows : {scatter_shape_rows, graph_shape_rows, attention_shape_rows}) {
    std::ranges::move(hiding_launches(shape_rows()), std::back_inserter(rows));
  }
  std::erase_if(rows, [&](const Row& row) {
    return (!text("family").empty() && row.family != text("family")) ||
           row.key().find(text("filter")) == std::string::npos;
  });
  TORCH_CHECK(!rows.empty(), "no row matches --family '", text("family"), "' and --filter '",
              text("filter"), "'");

  const Setting setting{.device = device,
                        .scale = examples::positive_option(arguments, "scale"),
                        .is_odd = arguments.count("odd") > 0};
  const bool has_bars = setting.scale == 1 && !setting.is_odd;
  const PeakRates peak = measure_peak_rates(device);
  Report report(device_name(device), peak, text("csv"), has_bars ? text("bars") : "");
  int too_large = 0;
  for (const Row& row : rows) {
    torch::manual_seed(0);
    allow_tf32(row.dtype == "tf32" && arguments.count("no-tf32") == 0);
    try {
      const Contest contest = row.prepare(setting);
      const bool compares = arguments.count("no-rivals") == 0;
      report.add(row, measure(contest, device, peak, compares && !contest.rivals.empty()));
      if (compares && (!contest.rivals.empty() || contest.reference || contest.checked_instead)) {
        check_against_rival(contest.checked_instead ? contest.checked_instead() : contest);
      }
    } catch (const c10::OutOfMemoryError&) {
      std::cout << row.key() << ": out of memory\n";
      ++too_large;
    }
  }
  TORCH_CHECK(too_large == 0, too_large, " rows did not fit in the GPU's memory; lower --scale");
  TORCH_CHECK(report.missed_bars() == 0, report.missed_bars(), " rows missed their bars");
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::bench

int main(int argc, char** argv) {
  return offgrid::examples::run_program(offgrid::bench::declare_options, argc, argv,
                                        offgrid::bench::run_rows);
}
