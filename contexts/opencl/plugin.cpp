// The opencl engine. Its device adds a rule for each op of the host's kernel generator.
#include <array>

#include "matmul.h"

const TrestlePlugin* trestle_plugin() {
  namespace plugin = trestle::plugin;
  namespace opencl = trestle::opencl;
  static const std::array rules{
      plugin::rule<opencl::Matmul, opencl::Stream>("matmul", TRESTLE_TAKES_EPILOGUES)};
  static const TrestlePlugin table = plugin::table<opencl::Device>("opencl", rules);
  return &table;
}
