// OpenAI's API over HTTP.
#pragma once

#include <memory>

#include "language/openai.h"
#include "language/service.h"

namespace trestle::cli {

/// Who can reach the server, and who may use it.
struct Access {
  std::string host;
  /// 0 takes any that is free.
  int port;
  std::optional<std::string> key;

  /// Throws InputError if other machines could use it without a key.
  void check() const;
};

class Server {
 public:
  /// Listens. Throws InputError if it cannot.
  Server(const Access& access, const openai::ServedModel& model, GenerationService& service);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  std::string url() const;
  /// Answers that many connections at once, with the model on this thread. On SIGTERM or SIGINT it stops
  /// listening, and returns when all that it took are answered.
  void run(int64_t connections, const std::function<void()>& ready);

 private:
  class Http;
  std::unique_ptr<Http> http_;
};

}  // namespace trestle::cli
