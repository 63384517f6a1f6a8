// The JSON of OpenAI's completion API, without the HTTP.
#pragma once

#include "graph/error.h"
#include "language/generator.h"

namespace trestle::openai {

/// A refusal or a failure, with its HTTP status.
class Problem : public Error {
 public:
  Problem(int status, const std::string& message, std::string parameter = "", std::string code = "")
      : Error("{}", message), status(status), parameter(std::move(parameter)), code(std::move(code)) {}

  std::string json() const;

  int status;
  std::string parameter;
  std::string code;
};

struct ServedModel {
  const LanguageModel& language;
  std::string name;
  int64_t context;
  /// In Unix time.
  int64_t created;

  /// Throws Problem if the name is another.
  void expect(const std::string& asked) const;
  std::string json() const;
  std::string listJson() const;
};

/// One call of /v1/chat/completions or /v1/completions.
class Call {
 public:
  /// Throws Problem, naming the parameter, if it is not valid or asks for what is not supported.
  Call(const ServedModel& model, bool isChat, std::string_view body);

  const Request& request() const { return request_; }
  bool isStreamed() const { return isStreamed_; }

  /// The whole answer, if it is not streamed.
  std::string answer(const Completion& completion) const;
  /// Server-sent events: those that start a stream, those for more text, and those that end it. Each may be
  /// empty.
  std::string opening() const;
  std::string more(const std::string& text) const;
  std::string closing(const Completion& completion) const;
  static std::string closing(const Problem& problem);

 private:
  class Reader;
  class Writer;

  Request request_;
  bool isChat_;
  bool isStreamed_ = false;
  bool streamsUsage_ = false;
  std::string model_;
  std::string id_;
  int64_t created_;
};

}  // namespace trestle::openai
