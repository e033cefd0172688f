// Takes the place of netcdf.cpp in a build without netcdf-c.
#include "offgrid/io/netcdf.h"

namespace offgrid::io {

bool has_netcdf() { return false; }

GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& /*variables*/) {
  TORCH_CHECK(false, path.string(),
              ": cannot be read, since offgrid was built without NetCDF. Install netcdf-c "
              "(Debian: libnetcdf-dev) and build again, or convert the fields to .npy");
}

}  // namespace offgrid::io
