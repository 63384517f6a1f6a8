#include "snippets.h"

#include <span>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace trestle::ptx {
namespace {

using Lines = std::span<const std::string>;

Lines linesOf(std::string_view snippet) {
  static const auto snippets = [] {
    std::map<std::string, std::vector<std::string>, std::less<>> all;
    std::string name;
    std::istringstream files{std::string(kernelFiles)};
    for (std::string line; std::getline(files, line);) {
      line = line.substr(0, line.find("//"));
      line.erase(line.find_last_not_of(" \r") + 1);
      if (line.starts_with("#snippet ")) {
        name = line.substr(line.find(' ') + 1);
        all[name] = {};
      } else if (!line.empty()) {
        all[name].push_back(line);
      }
    }
    return all;
  }();
  const auto found = snippets.find(snippet);
  if (found == snippets.end()) throw std::logic_error("there is no PTX for " + std::string(snippet));
  return found->second;
}

/// A hole's name is letters only, so `%sum$i_$j` has two.
std::string fill(std::string_view line, const Holes& holes) {
  constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::string filled;
  for (size_t start = line.find('$'); start != std::string_view::npos; start = line.find('$')) {
    const size_t end = std::min(line.find_first_not_of(letters, start + 1), line.size());
    const auto found = holes.find(line.substr(start + 1, end - start - 1));
    if (found == holes.end()) throw std::logic_error("nothing fills the hole in " + std::string(line));
    filled.append(line.substr(0, start)).append(found->second);
    line.remove_prefix(end);
  }
  return filled.append(line);
}

/// The lines up to the #else or #end that closes the block they are in.
Lines block(Lines lines) {
  int depth = 0;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (depth == 0 && (lines[i] == "#else" || lines[i] == "#end")) return lines.first(i);
    if (lines[i].starts_with("#if ") || lines[i].starts_with("#for ")) ++depth;
    if (lines[i] == "#end") --depth;
  }
  throw std::logic_error("an #end is missing");
}

void write(std::string& code, Lines lines, const Holes& holes) {
  for (size_t i = 0; i < lines.size(); ++i) {
    if (!lines[i].starts_with('#')) {
      code += fill(lines[i], holes) + '\n';
      continue;
    }
    std::istringstream words(lines[i]);
    std::string directive;
    std::string subject;
    words >> directive >> subject;
    Holes inner = holes;
    if (directive == "#use") {
      for (std::string word; words >> word;)
        inner[word.substr(0, word.find('='))] = fill(word.substr(word.find('=') + 1), holes);
      write(code, linesOf(fill(subject, holes)), inner);
      continue;
    }
    const Lines body = block(lines.subspan(i + 1));
    i += body.size() + 1;
    if (directive == "#for") {
      std::string count;
      words >> count;
      for (int n = 0; n < std::stoi(fill(count, holes)); ++n) {
        inner[subject] = n;
        write(code, body, inner);
      }
    } else {
      Lines otherwise;
      if (lines[i] == "#else") {
        otherwise = block(lines.subspan(i + 1));
        i += otherwise.size() + 1;
      }
      write(code, fill(subject, holes) != "0" ? body : otherwise, holes);
    }
  }
}

}  // namespace

Holes operator+(const Holes& left, Holes right) {
  right.insert(left.begin(), left.end());
  return right;
}

std::string expand(std::string_view snippet, const Holes& holes) {
  std::string code;
  write(code, linesOf(snippet), holes);
  return code;
}

}  // namespace trestle::ptx
