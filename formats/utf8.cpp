#include "formats/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace trestle {
namespace {

bool isAscii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

/// The length of the first character; negative if it is not valid.
int64_t readCharacter(std::string_view text, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &character);
}

int combiningClass(int32_t character) { return utf8proc_get_property(character)->combining_class; }

/// In steps, because utf8proc_map takes quadratic time to order a long run of accents.
void appendComposed(std::string& out, std::string_view text, std::vector<int32_t>& characters) {
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  characters.clear();
  while (!text.empty()) {
    std::array<int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(takeCharacter(text)), parts.data(),
                                               parts.size(), options, nullptr);
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  for (auto run = characters.begin(); run != characters.end();) {
    const auto end = std::find_if_not(run, characters.end(), combiningClass);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combiningClass);
    run = std::find_if(end, characters.end(), combiningClass);
  }
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), options));
  for (const int32_t character : characters) appendUtf8(out, character);
}

}  // namespace

std::string_view validUtf8Start(std::string_view bytes) {
  size_t end = 0;
  for (int32_t character = 0; end < bytes.size();) {
    if (uint64_t eight = 0; end + sizeof eight <= bytes.size()) {
      std::memcpy(&eight, &bytes[end], sizeof eight);
      if ((eight & 0x8080808080808080U) == 0) {
        end += sizeof eight;
        continue;
      }
    }
    const int64_t length = isAscii(bytes[end]) ? 1 : readCharacter(bytes.substr(end), character);
    if (length < 0) break;
    end += length;
  }
  return bytes.substr(0, end);
}

std::string toNfc(std::string_view text) {
  std::string out;
  std::vector<int32_t> characters;
  // Nothing combines with an ASCII character that follows it, so each stretch between them stands alone.
  for (const char* at = text.begin(); at != text.end();) {
    const char* other = std::find_if_not(at, text.end(), isAscii);
    const char* base = other == at ? at : other - 1;
    out.append(at, base);
    at = std::find_if(other, text.end(), isAscii);
    appendComposed(out, {base, at}, characters);
  }
  return out;
}

std::string composeName(std::string name) {
  if (std::ranges::all_of(name, isAscii) || validUtf8Start(name).size() < name.size()) return name;
  return toNfc(name);
}

void appendUtf8(std::string& text, char32_t character) {
  std::array<uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(character), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

char32_t takeCharacter(std::string_view& text) {
  int32_t character = 0;
  text.remove_prefix(std::max<int64_t>(readCharacter(text, character), 1));
  return character;
}

}  // namespace trestle
