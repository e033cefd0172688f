// The LINQS layout of Cora and CiteSeer.
#pragma once

#include <filesystem>
#include <string>

#include "offgrid/io/node_dataset.h"

namespace offgrid::io {

// NAME.content and NAME.cites, without a split.
NodeDataset read_linqs(const std::filesystem::path& folder, const std::string& name);

}  // namespace offgrid::io
