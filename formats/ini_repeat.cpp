#include "formats/ini_repeat.h"

#include <algorithm>
#include <charconv>
#include <span>

#include "formats/ini.h"
#include "formats/ini_size.h"
#include "graph/error.h"

namespace trestle {
namespace {

const Setting* repeatOf(const Section& section) {
  return isReservedSection(section.name) ? nullptr : section.find("repeat");
}

int64_t countOf(const Section& block) {
  constexpr int64_t limit = IniSize::mostSections;
  for (const Setting& setting : block.settings) {
    if (setting.key != "repeat" && setting.key != "input_layers") {
      throw InputError(
          "{}[{}] repeats, so it takes only repeat and input_layers, and not '{}'; its layers are sections "
          "such as [{}/first]",
          setting.origin.prefix(), block.name, setting.key, block.name);
    }
  }
  const Setting& repeat = *repeatOf(block);
  int64_t count = 0;
  const char* end = repeat.value.data() + repeat.value.size();
  if (std::from_chars(repeat.value.data(), end, count).ptr != end || count < 1 || count > limit)
    throw InputError("{}[{}] repeat = {}: expected a whole number from 1 to {}", repeat.origin.prefix(),
                     block.name, repeat.value, limit);
  return count;
}

void checkIsNoCopy(const Section& member, const Section& block) {
  const size_t end = member.name.find_first_not_of("0123456789", block.name.size() + 1);
  if (end == block.name.size() + 1 || end == std::string::npos || member.name[end] != '/' ||
      member.find("type") != nullptr)
    return;
  throw InputError("{}[{}] is one copy of [{}{}]; give that a value for each copy, as in {{a | b | ...}}",
                   member.origin.prefix(), member.name, block.name, member.name.substr(end));
}

/// "{a | b}" gives each copy the next in turn, and "{a | b | ...}" stays with the last.
std::string valueFor(const Setting& setting, int64_t copy) {
  const std::string& text = setting.value;
  if (!text.starts_with('{')) return text;
  if (!text.ends_with('}'))
    throw InputError("{}{} = {}: the closing brace is missing", setting.origin.prefix(), setting.key, text);
  const std::vector<std::string> choices = split(text.substr(1, text.size() - 2), '|');
  if (choices.size() > 1 && choices.back() == "...") return choices[std::min(copy, std::ssize(choices) - 2)];
  return choices.empty() ? "" : choices[copy % std::ssize(choices)];
}

void addCopies(Description& result, const Section& block, std::span<const Section> members, int64_t count,
               Renaming& outputs) {
  const Setting* given = block.find("input_layers");
  Setting input = given != nullptr ? *given : Setting{"input_layers", "", block.origin};
  for (auto above = result.rbegin(); given == nullptr && above != result.rend(); ++above) {
    if (isReservedSection(above->name)) continue;
    input.value = above->find("name") != nullptr ? above->find("name")->value : above->name;
    break;
  }
  if (input.value.empty() || input.value.find(',') != std::string::npos)
    throw InputError("{}[{}] needs one named layer as its input, above it or in input_layers",
                     input.origin.prefix(), block.name);
  redirect(input, outputs);

  Renaming renamed = outputs;
  for (int64_t copy = 0; copy < count; ++copy) {
    renamed[block.name] = input.value;
    for (const Section& member : members)
      renamed[member.name] = fmt::format("{}/{}{}", block.name, copy, member.name.substr(block.name.size()));
    for (const Section& member : members) {
      Section& layer = result.emplace_back(Section{renamed[member.name], {}, member.origin});
      if (&member == members.data()) layer.set(input);
      for (Setting setting : member.settings) {
        if (setting.key == "name" || setting.key == "repeat")
          throw InputError("{}a layer of a repeated block cannot have the key '{}'", setting.origin.prefix(),
                           setting.key);
        setting.value = valueFor(setting, copy);
        if (namesLayers(setting)) redirect(setting, renamed);
        if (!setting.value.empty()) layer.set(setting);
      }
    }
    input.value = result.back().name;
  }
  outputs[block.name] = input.value;
}

}  // namespace

Description expandRepeats(const Description& description) {
  Description result;
  Renaming outputs;
  std::vector<size_t> own;
  IniSize size;
  for (auto section = description.begin(); section != description.end(); ++section) {
    if (repeatOf(*section) == nullptr) {
      size.add(IniSize::of(*section), section->origin);
      own.push_back(result.size());
      result.push_back(*section);
      continue;
    }
    const auto isMember = [prefix = section->name + "/"](const Section& other) {
      return other.name.starts_with(prefix);
    };
    const int64_t count = countOf(*section);
    const auto last = std::find_if_not(section + 1, description.end(), isMember);
    for (const Section& other : description) {
      if (isMember(other)) checkIsNoCopy(other, *section);
    }
    if (last == section + 1 || last - (section + 1) != std::ranges::count_if(description, isMember))
      throw InputError("{}[{}] repeats, so its layers, such as [{}/first], must come straight after it",
                       section->origin.prefix(), section->name, section->name);
    for (const Section& member : std::span(section + 1, last))
      size.add(IniSize::of(member), section->origin, count);
    addCopies(result, *section, {section + 1, last}, count, outputs);
    section = last - 1;
  }
  for (size_t i = 0; !outputs.empty() && i < own.size(); ++i) {
    for (Setting& setting : result[own[i]].settings) {
      if (namesLayers(setting)) redirect(setting, outputs);
    }
  }
  return result;
}

}  // namespace trestle
