// The arrays and text attributes of an HDF5 file. The HDF5 library is loaded at the first use.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensor/array.h"

namespace trestle {

struct Hdf5File {
  /// The data sets of floats, as f32, by their paths without the first slash.
  std::map<std::string, Array> arrays;
  /// By "PATH@ATTRIBUTE", where the root's path is empty.
  std::map<std::string, std::string> texts;
};

/// Reads every data set that is not in a `skipped` group of the root, and the groups' attributes of these
/// names. Throws InputError at links, filters and data that lie in other files.
Hdf5File readHdf5(std::string_view bytes, const std::vector<std::string>& attributes,
                  const std::vector<std::string>& skipped);

}  // namespace trestle
