// Where the entries of an uncompressed zip file lie. Zip libraries copy them out, and do not tell.
#pragma once

#include <map>
#include <string_view>

namespace trestle {

/// By name; both are parts of `file`. Throws InputError if one is compressed. Checksums are not read.
std::map<std::string_view, std::string_view> mapZip(std::string_view file);

}  // namespace trestle
