// Takes the place of this folder's other files in a build without netcdf-c.
#include "offgrid/io/netcdf.h"

namespace offgrid::io {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& path, bool reads) {
  TORCH_CHECK(false, path.string(), ": cannot be ", reads ? "read" : "written",
              ", since offgrid was built without NetCDF. Install netcdf-c "
              "(Debian: libnetcdf-dev) and build again",
              reads ? ", or convert the fields to .npy" : "");
}

}  // namespace

bool has_netcdf() { return false; }

GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& /*variables*/) {
  refuse(path, /*reads=*/true);
}

NetcdfSeries::NetcdfSeries(const std::vector<std::filesystem::path>& paths,
                           const std::vector<std::string>& /*variables*/) {
  refuse(paths.empty() ? "" : paths.front(), /*reads=*/true);
}

at::Tensor NetcdfSeries::read(int64_t /*first*/, int64_t /*count*/) const { return header_.values; }

void write_netcdf(const std::filesystem::path& path, const GlobalFields& /*fields*/,
                  const NetcdfWriteOptions& /*options*/) {
  refuse(path, /*reads=*/false);
}

}  // namespace offgrid::io
