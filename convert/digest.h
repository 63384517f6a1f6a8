// Hashes of downloads, through OpenSSL's libcrypto.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace trestle {

/// Of the parts one after another, in hexadecimal. `algorithm` is OpenSSL's name, such as "SHA256".
std::string digestOf(const char* algorithm, std::initializer_list<std::string_view> parts);

}  // namespace trestle
