// The table of ops. op_table_test.cpp runs every row on every device.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/gradcheck.h"

namespace offgrid::test {

using Keywords = std::map<std::string, c10::IValue>;

struct Sample {
  std::string label;
  // On the CPU. Float64 tensors are values, which tests cast; all others are indices.
  Tensors inputs;
  Function run;
  // Plain loops over CPU inputs. Floating results are float64, whatever the inputs.
  Function reference;
  // For the call by name: the inputs fill the schema's tensor parameters in order, and these or
  // the defaults fill the rest.
  Keywords keywords;
  std::function<Keywords(const Tensors&)> keywords_from_inputs;  // more of them, or null
  std::string overload;
  bool callable_by_name = true;
  bool has_16_bits =
      true;  // else a constant of the op is rounded too, and the family's tests check that
  bool reads_size_from_data = false;  // so it can be neither captured nor run on Meta
};

struct BadInput {
  std::vector<std::string> message;  // besides the op's name
  std::function<void(at::Device)> action;
};

struct OpRow {
  std::string name;  // without "offgrid::"
  // Of the values. Empty for an op that has no gradient.
  std::vector<at::ScalarType> dtypes;
  std::function<std::vector<Sample>()> samples;
  std::vector<BadInput> bad_inputs;
  bool follows_autocast = false;      // else it keeps its dtype
  bool widens_result = false;         // to float32, even under autocast
  bool has_second_derivative = true;  // else asking for one throws
  bool takes_negatives = true;
};

std::vector<OpRow> indptr_rows();
std::vector<OpRow> scatter_rows();
std::vector<OpRow> norm_rows();
std::vector<OpRow> graph_rows();
std::vector<OpRow> geometry_rows();
std::vector<OpRow> point_rows();
std::vector<OpRow> voxel_rows();
std::vector<OpRow> sphere_rows();
std::vector<OpRow> weather_rows();
std::vector<OpRow> attention_rows();
std::vector<OpRow> decoder_attention_rows();
std::vector<OpRow> transformer_rows();

}  // namespace offgrid::test
