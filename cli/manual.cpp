#include "cli/manual.h"

#include <algorithm>
#include <map>

#include "graph/version.h"
#include "model/settings.h"

namespace trestle::cli {
namespace {

using Argument = Syntax::Argument;

std::string roff(const std::string& text) {
  std::string escaped = text.starts_with('.') ? "\\&" : "";
  const std::map<char, std::string> marks{{'\\', "\\e"}, {'-', "\\-"}, {'\'', "\\(aq"}, {'`', "\\(ga"}};
  for (const char letter : text)
    escaped += marks.contains(letter) ? marks.at(letter) : std::string(1, letter);
  return escaped;
}

std::string entryOf(const Argument& argument) {
  return fmt::format(".TP\n\\f{}{}\\fR{}\n{}\n", argument.isOption() ? 'B' : 'I', roff(argument.name),
                     argument.value.empty() ? "" : " \\fI" + roff(argument.value) + "\\fR",
                     roff(argument.help));
}

/// The commands that do something, each under its full name.
std::vector<Syntax> leavesOf(const Syntax& command) {
  if (command.commands.empty()) return {command};
  std::vector<Syntax> leaves;
  for (const Syntax& each : command.commands) {
    for (const Syntax& leaf : leavesOf(each)) leaves.emplace_back(leaf).name = command.name + " " + leaf.name;
  }
  return leaves;
}

const std::map<std::string, std::string> scripts{{"bash", R"sh(_trestle() {
  local IFS=$'\n'
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null | cut -f1)
}
complete -o default -F _trestle trestle)sh"},
                                                 {"zsh", R"sh(#compdef trestle
_trestle() {
  local -a found=(${(f)"$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  found=(${${found//:/\\:}/$'\t'/:})
  if (($#found)); then _describe trestle found; else _files; fi
}
if [[ $funcstack[1] == _trestle ]]; then _trestle "$@"; else compdef _trestle trestle; fi)sh"},
                                                 {"fish", R"sh(function __trestle_complete
    set -l words (commandline -opc)
    set -l last (commandline -ct)
    set -l found (command $words[1] __complete $words[2..-1] "$last" 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        __fish_complete_path "$last"
    end
end
complete -c trestle -f -a '(__trestle_complete)')sh"}};

using Choices = std::vector<std::pair<std::string, std::string>>;

Choices valuesOf(const Syntax& command, const Argument& argument) {
  Choices choices;
  if (argument.name == "--engine" || (command.name == "check-engine" && !argument.isOption())) {
    choices.emplace_back("auto", "The fastest present");
    for (const Engine::Status& engine : Engine::Global().list()) {
      if (engine.available) choices.emplace_back(engine.name, engine.detail);
    }
  } else if (argument.name == "--precision") {
    const std::string listed = ModelSettings().precision.expected;  // "one of a, b".
    for (const std::string& item : split(listed, ',')) choices.emplace_back(split(item, ' ').back(), "");
  } else if (argument.name == "SHELL") {
    for (const auto& script : scripts) choices.emplace_back(script.first, "");
  }
  return choices;
}

}  // namespace

std::string manPage(const Syntax& program) {
  const std::vector<Syntax> commands = leavesOf(program);
  std::string page = fmt::format(
      ".TH TRESTLE 1 \"\" \"trestle {}\"\n.nh\n.ad l\n.SH NAME\ntrestle \\- {}\n.SH "
      "SYNOPSIS\n\\fBtrestle\\fR \\fICOMMAND\\fR "
      "[\\fIARGUMENT\\fR]...\n.SH COMMANDS\n",
      TRESTLE_VERSION, roff(program.help));
  // An option that many commands have is described once.
  std::vector<Argument> shared;
  for (const Syntax& command : commands) {
    std::string usage = command.name;
    std::string entries;
    std::vector<std::string> others;
    for (const Argument& argument : command.arguments) {
      const std::string form = argument.name + (argument.value.empty() ? "" : " " + argument.value);
      if (argument.isRequired || !argument.isOption())
        usage += argument.isRequired ? " " + form : " [" + form + "]";
      const auto hasIt = [&](const Syntax& other) {
        return std::ranges::count(other.arguments, argument) > 0;
      };
      if (std::ranges::count_if(commands, hasIt) <= 3) {
        entries += entryOf(argument);
        continue;
      }
      if (argument.isOption() && argument.name != "--help") others.push_back(roff(argument.name));
      if (std::ranges::count(shared, argument) == 0) shared.push_back(argument);
    }
    page += fmt::format(".SS \"{}\"\n{}.\n{}", roff(usage), roff(command.help), entries);
    if (!others.empty()) page += fmt::format(".PP\nIt also takes {}.\n", join(others));
  }
  page += ".SH \"SHARED ARGUMENTS\"\n";
  for (const Argument& argument : shared) page += entryOf(argument);
  return page +
         ".SH \"EXIT STATUS\"\n0 on success, 2 for a bad argument or input file, and 1 for any other "
         "failure.\n"
         ".SH \"SEE ALSO\"\n\\fBtrestle keys\\fR prints the reference for INI files.";
}

std::string completionScript(const std::string& shell) {
  if (!scripts.contains(shell))
    throw InputError("there is no completion for '{}'; use bash, fish or zsh", shell);
  return scripts.at(shell);
}

std::string completions(const Syntax& program, const std::vector<std::string>& words) {
  const Syntax* command = &program;
  const Argument* awaited = nullptr;  // The option that the next word belongs to.
  size_t places = 0;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const auto inner = std::ranges::find(command->commands, words[i], &Syntax::name);
    const auto option = std::ranges::find(command->arguments, words[i], &Argument::name);
    if (awaited) {
      if (words[i] != "=") awaited = nullptr;  // bash makes a word of that.
    } else if (inner != command->commands.end()) {
      command = &*inner;
    } else if (!words[i].starts_with('-')) {
      ++places;
    } else if (option != command->arguments.end() && !option->value.empty()) {
      awaited = &*option;
    }
  }
  const std::string start = words.empty() || words.back() == "=" ? "" : words.back();
  // The other shells keep --option=value as one word, and replace all of it.
  const std::string joined = start.starts_with("--") ? start.substr(0, start.find('=') + 1) : "";
  for (const Argument& argument : command->arguments) {
    if (argument.name + "=" == joined) awaited = &argument;
  }
  Choices choices;
  if (awaited) {
    choices = valuesOf(*command, *awaited);
  } else if (joined.empty()) {
    for (const Syntax& inner : command->commands) choices.emplace_back(inner.name, inner.help);
    for (size_t place = 0; const Argument& argument : command->arguments) {
      if (argument.isOption() && start.starts_with('-')) choices.emplace_back(argument.name, argument.help);
      if (argument.isOption() || place++ != places) continue;
      std::ranges::copy(valuesOf(*command, argument), std::back_inserter(choices));
    }
  }
  std::string lines;
  for (const auto& [word, help] : choices) {
    if ((joined + word).starts_with(start)) lines += fmt::format("{}{}\t{}\n", joined, word, help);
  }
  return lines;
}

}  // namespace trestle::cli
