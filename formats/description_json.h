// A description as JSON, so that a weights file can carry its model:
//
//   [{"name": "fc", "settings": [["type", "fully_connected"], ["unit", "10"]]}]
#pragma once

#include <string>

#include "formats/description.h"

namespace trestle {

/// Origins are not kept. Bytes that are not UTF-8 become U+FFFD.
std::string toJson(const Description& description);

/// Every section and setting gets `origin`.
Description descriptionFromJson(const std::string& text, const Origin& origin);

}  // namespace trestle
