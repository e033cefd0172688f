// Joins the fields of several files, by time and by channel.
#include <algorithm>
#include <iomanip>
#include <numeric>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/io/netcdf.h"

#include "io/netcdf/calendar.h"
#include "io/netcdf/layout.h"

namespace offgrid::io {
namespace {

using Places = std::vector<int64_t>;

void check_same_grid(const FieldLayout& file, const FieldLayout& first) {
  for (const auto& [axis, member] : {std::pair("latitudes", &GlobalFields::latitudes),
                                     std::pair("longitudes", &GlobalFields::longitudes)}) {
    const at::Tensor& own = file.header.*member;
    const at::Tensor& usual = first.header.*member;
    TORCH_CHECK(own.numel() == usual.numel(), file.name, ": has ", own.numel(), " ", axis, ", but ",
                first.name, " has ", usual.numel());
    const auto worst = (own - usual).abs().argmax().item<int64_t>();
    TORCH_CHECK((own - usual)[worst].abs().item<double>() < 1e-3, file.name, ": has other ", axis,
                " than ", first.name, ": ", own[worst].item<double>(), " in place of ",
                usual[worst].item<double>());
  }
}

// Each variable's channels stay together, in the order of `variables` or else of the files.
void join_channels(const std::vector<FieldLayout>& files, std::vector<std::string> variables,
                   GlobalFields& joined) {
  const bool takes_all = variables.empty();
  for (const FieldLayout& file : files) {
    for (const ChannelOrigin& origin : file.header.origins) {
      if (takes_all && std::ranges::count(variables, origin.variable) == 0) {
        variables.push_back(origin.variable);
      }
    }
  }
  std::vector<const FieldLayout*> sources;
  for (const std::string& variable : variables) {
    const int64_t first = std::ssize(joined.names);
    for (const FieldLayout& file : files) {
      const GlobalFields& own = file.header;
      for (size_t i = 0; i < own.names.size(); ++i) {
        if (own.origins[i].variable != variable) {
          continue;
        }
        const int64_t place = std::ranges::find(joined.names, own.names[i]) - joined.names.begin();
        if (place == std::ssize(joined.names)) {
          joined.names.push_back(own.names[i]);
          joined.units.push_back(own.units[i]);
          joined.origins.push_back(own.origins[i]);
          joined.stored_levels.push_back(place - first);
          sources.push_back(&file);
        }
        TORCH_CHECK(own.units[i] == joined.units[place], file.name, ": has '", own.names[i],
                    "' in the units '", own.units[i], "', but ", sources[place]->name,
                    " has it in '", joined.units[place], "'");
      }
    }
    TORCH_CHECK(std::ranges::count(joined.origins, variable, &ChannelOrigin::variable) > 0,
                "none of the files has the field '", variable, "'");
  }
}

// In the units of `first`.
std::vector<double> times_beside(const FieldLayout& file, const FieldLayout& first) {
  const Times& own = file.times;
  const Times& usual = first.times;
  const auto spelt = [](const Times& times) {
    return times.calendar.empty() ? "standard" : times.calendar;
  };
  TORCH_CHECK(days_in_year(own.calendar) == days_in_year(usual.calendar) &&
                  (own.calendar == "julian") == (usual.calendar == "julian"),
              file.name, ": has the calendar '", spelt(own), "', but ", first.name, " has '",
              spelt(usual), "'");
  const std::optional<double> epoch = file.header.epoch_hours;
  const std::optional<double> usual_epoch = first.header.epoch_hours;
  const bool are_dates = epoch.has_value() && usual_epoch.has_value();
  TORCH_CHECK(are_dates || own.units == usual.units, file.name, ": its times in '", own.units,
              "' cannot be compared with those of ", first.name, " in '", usual.units, "'");
  std::vector<double> values = own.values;
  for (double& value : values) {
    value += epoch.value_or(0) - usual_epoch.value_or(0);
  }
  return values;
}

// Returns the steps that each file has. One without time has them all.
std::vector<Places> join_times(const std::vector<FieldLayout>& files, GlobalFields& joined) {
  const auto first =
      std::ranges::find_if(files, [](const auto& file) { return !file.times.values.empty(); });
  std::vector<std::pair<double, size_t>> stamps;
  double rounding = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i].times.values.empty()) {
      TORCH_CHECK(first != files.end() && files[i].times.stored.size() == 1, files[i].name,
                  ": has no time coordinate, so its place among the other files is unknown");
      continue;
    }
    for (const double time : times_beside(files[i], *first)) {
      stamps.emplace_back(time, i);
    }
    rounding = std::max(rounding, files[i].times.rounding);
  }
  std::ranges::sort(stamps);
  Times times = first->times;
  times.values.clear();
  times.rounding = rounding;
  // A change of unit or epoch rounds a time.
  const double slack = std::max(1e-6, (stamps.back().first - stamps.front().first) * 0x1p-48);
  std::vector<Places> steps(files.size());
  for (const auto& [time, file] : stamps) {
    if (times.values.empty() || time - times.values.back() > slack) {
      times.values.push_back(time);
    }
    steps[file].push_back(std::ssize(times.values) - 1);
  }
  for (Places& own : steps) {
    if (own.empty()) {
      own.resize(times.values.size());
      std::iota(own.begin(), own.end(), 0);
    }
  }
  set_times(joined, times);
  return steps;
}

void check_each_time_once(const std::vector<FieldLayout>& files, const std::vector<Places>& steps,
                          const GlobalFields& joined) {
  const auto when = [&](int64_t step) {
    return c10::str(std::setprecision(12), joined.times[step].item<double>(), " ",
                    joined.time_units);
  };
  for (const std::string& name : joined.names) {
    std::vector<const FieldLayout*> sources(joined.steps.numel());
    for (size_t i = 0; i < files.size(); ++i) {
      if (std::ranges::count(files[i].header.names, name) == 0) {
        continue;
      }
      for (const int64_t step : steps[i]) {
        TORCH_CHECK(sources[step] == nullptr, files[i].name, ": has '", name, "' at ", when(step),
                    ", and so has ", sources[step]->name, "; keep one of them");
        sources[step] = &files[i];
      }
    }
    const int64_t gap = std::ranges::find(sources, nullptr) - sources.begin();
    for (size_t i = 0; i < files.size(); ++i) {
      TORCH_CHECK(files[i].times.values.empty() || !std::ranges::binary_search(steps[i], gap),
                  files[i].name, ": has fields at ", when(gap), ", but no file has '", name,
                  "' then");
    }
  }
}

}  // namespace

struct NetcdfSeries::Part {
  FieldLayout file;
  // Where its own lie in the series.
  Places steps;
  Places channels;
};

NetcdfSeries::NetcdfSeries(const std::vector<std::filesystem::path>& paths,
                           const std::vector<std::string>& variables) {
  TORCH_CHECK(!paths.empty(), "NetcdfSeries: there are no files");
  std::vector<FieldLayout> files;
  files.reserve(paths.size());
  for (const std::filesystem::path& path : paths) {
    files.emplace_back(path, variables, /*may_lack=*/paths.size() > 1);
  }
  std::erase_if(files, [](const FieldLayout& file) { return file.header.names.empty(); });
  join_channels(files, variables, header_);
  if (files.size() == 1) {
    header_ = files.front().header;
    parts_.push_back(std::make_shared<Part>(Part{.file = std::move(files.front())}));
    return;
  }
  for (const FieldLayout& file : files) {
    check_same_grid(file, files.front());
  }
  header_.made_by = files.front().header.made_by;
  header_.latitudes = files.front().header.latitudes;
  header_.longitudes = files.front().header.longitudes;
  std::vector<Places> steps = join_times(files, header_);
  check_each_time_once(files, steps, header_);
  for (size_t i = 0; i < files.size(); ++i) {
    Part part{.file = std::move(files[i]), .steps = std::move(steps[i])};
    for (const std::string& name : part.file.header.names) {
      part.channels.push_back(std::ranges::find(header_.names, name) - header_.names.begin());
    }
    parts_.push_back(std::make_shared<Part>(std::move(part)));
  }
}

at::Tensor NetcdfSeries::read(int64_t first, int64_t count) const {
  const FieldLayout& front = parts_.front()->file;
  TORCH_CHECK(first >= 0 && count > 0 && count <= header_.steps.numel() - first, front.name, ": ",
              count, " steps from step ", first, " are not among the ", header_.steps.numel());
  if (parts_.size() == 1) {
    return front.read(first, count);
  }
  const int64_t nlat = header_.latitudes.numel();
  const int64_t nlon = header_.longitudes.numel();
  const int64_t channels = std::ssize(header_.names);
  check_fits_memory(front.name,
                    static_cast<double>(count) * static_cast<double>(channels * nlat * nlon));
  at::Tensor values = at::empty({count, channels, nlat, nlon}, at::kFloat);
  for (const auto& part : parts_) {
    const auto begin = std::ranges::lower_bound(part->steps, first);
    const auto end = std::ranges::lower_bound(part->steps, first + count);
    if (begin != end) {
      values.index_put_(
          {at::tensor(Places(begin, end)).unsqueeze(1) - first, at::tensor(part->channels)},
          part->file.times.values.empty()
              ? part->file.read(0, 1)
              : part->file.read(begin - part->steps.begin(), end - begin));
    }
  }
  return values;
}

bool has_netcdf() { return true; }

GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables) {
  const FieldLayout file(path, variables, /*may_lack=*/false);
  GlobalFields fields = file.header;
  fields.values = file.read(0, fields.steps.numel());
  return fields;
}

}  // namespace offgrid::io
