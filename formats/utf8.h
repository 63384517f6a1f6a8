#pragma once

#include <string>
#include <string_view>

namespace trestle {

constexpr bool continuesCharacter(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

/// The longest start of `bytes` that is whole, valid UTF-8 characters.
std::string_view validUtf8Start(std::string_view bytes);

/// Unicode's composed form of valid UTF-8.
std::string toNfc(std::string_view text);
/// The same for a name in any bytes, since macOS writes accents apart. What is not UTF-8 stays as it is.
std::string composeName(std::string name);

void appendUtf8(std::string& text, char32_t character);
/// Removes the first character of valid UTF-8, and returns it.
char32_t takeCharacter(std::string_view& text);

}  // namespace trestle
