#include "cli/server.h"

#include <httplib.h>

#include <csignal>
#include <thread>

#include "cli/connection.h"

#include "formats/description.h"

namespace trestle::cli {
namespace {

using namespace std::chrono_literals;
using openai::Problem;

constexpr int64_t longestHead = 32 << 10;
constexpr int64_t longestBody = 4 << 20;
constexpr std::chrono::seconds timeForHead = 10s;
constexpr std::chrono::seconds timeForBody = 60s;
/// How often a thread that waits for the model looks whether its client is still there.
constexpr std::chrono::milliseconds glance = 50ms;

constexpr const char* chatPath = "/v1/chat/completions";
constexpr const char* textPath = "/v1/completions";
constexpr std::string_view modelPath = "/v1/models/";

/// The connection that this thread is answering. The library does not pass it to a handler.
thread_local Connection* client = nullptr;
/// For the signal handler.
volatile std::sig_atomic_t listener = -1;

/// By its spelling alone: whoever owns a name can have it resolve to loopback.
bool isLoopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

/// Of "NAME", "NAME:PORT" or "[ADDRESS]:PORT".
std::string hostOf(const std::string& header) {
  return toLower(header.starts_with('[') ? header.substr(1, header.find(']') - 1)
                                         : header.substr(0, header.find(':')));
}

/// Its time does not tell how much of the guess is right.
bool matches(std::string_view guess, std::string_view secret) {
  size_t difference = guess.size() ^ secret.size();
  for (size_t i = 0; i < guess.size(); ++i)
    difference |= static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

void reply(httplib::Response& response, const std::string& json, int status = 200) {
  response.status = status;
  response.set_content(json, "application/json");
  if (status == 401) response.set_header("WWW-Authenticate", "Bearer");
  if (status == 429) response.set_header("Retry-After", "1");
}

void report(const std::exception& problem) {
  std::fprintf(stderr, "warning: a request failed: %s\n", problem.what());
}

/// Whatever was thrown, as the client is told of it.
Problem problemOf(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Problem& problem) {
    return problem;
  } catch (const InputError& problem) {
    return {400, problem.what()};
  } catch (const std::exception& problem) {
    report(problem);
    return {500, problem.what()};
  }
}

Problem unreadable(int status) {
  if (client->isLate()) return {408, "the request took too long to arrive"};
  if (client->sentTooMuch()) return {431, fmt::format("the headers may have {} KiB", longestHead >> 10)};
  return {status, "the request is not valid HTTP"};
}

std::string bodyOf(const httplib::Request& request, const httplib::ContentReader& reader) {
  if (!toLower(request.get_header_value("Content-Type")).starts_with("application/json"))
    throw Problem(415, "the Content-Type must be application/json");
  if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding"))
    throw Problem(411, "the request needs a Content-Length");
  // Counted here, after any chunks are joined and any compression is undone.
  std::string body;
  const bool isWhole = reader(
      [&](const char* bytes, size_t count) { return std::ssize(body.append(bytes, count)) <= longestBody; });
  if (isWhole) return body;
  if (std::ssize(body) > longestBody || client->sentTooMuch())
    throw Problem(413, fmt::format("the body may have {} MiB", longestBody >> 20));
  throw unreadable(400);
}

void sendEvents(const openai::Call& call, GenerationService::Ticket& ticket, httplib::DataSink& sink) {
  // An empty write would end the body.
  const auto send = [&](const std::string& events) {
    return events.empty() || sink.write(events.data(), events.size());
  };
  try {
    for (bool goesOn = send(call.opening()); goesOn && !client->hasLeft();) {
      const auto [text, completion] = ticket.wait(glance);
      goesOn = send(call.more(text) + (completion ? call.closing(*completion) : "")) && !completion;
    }
  } catch (const std::exception&) {
    send(openai::Call::closing(problemOf(std::current_exception())));
  }
  sink.done();
}

/// The library's own stream takes headers of any size, at any pace, and hides that a client has left.
/// Which of these members it declares depends on its version.
// NOLINTBEGIN(modernize-use-override, readability-convert-member-functions-to-static)
class BoundedStream final : public httplib::Stream {
 public:
  ssize_t read(char* bytes, size_t count) { return client->read({bytes, count}); }
  ssize_t write(const char* bytes, size_t count) { return client->write({bytes, count}); }
  socket_t socket() const { return client->socket(); }
  // Reading and writing do their own waiting, and nothing uses the addresses.
  bool is_readable() const { return true; }
  bool is_writable() const { return true; }
  bool wait_readable() const { return true; }
  bool wait_writable() const { return true; }
  time_t duration() const { return 0; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
};
// NOLINTEND(modernize-use-override, readability-convert-member-functions-to-static)

}  // namespace

void Access::check() const {
  // The library takes a % in a header for an escape.
  if (key &&
      (key->empty() || std::ranges::any_of(*key, [](char c) { return c <= ' ' || c > '~' || c == '%'; })))
    throw InputError("the API key must be ASCII letters, digits or punctuation other than %, and not empty");
  if (!key && !isLoopback(host))
    throw InputError(
        "'{}' is not a loopback address, so it needs a key; set TRESTLE_API_KEY or give --api-key", host);
}

class Server::Http : public httplib::Server {
 public:
  Http(Access given, const openai::ServedModel& model, GenerationService& service)
      : access(std::move(given)), service(service), model_(model) {
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      authorize(request);
      if (request.method == "POST" && (request.path == chatPath || request.path == textPath))
        return HandlerResponse::Unhandled;
      reply(response, describe(request, response));
      return HandlerResponse::Handled;
    });
    for (const char* path : {chatPath, textPath}) {
      Post(path, [this](const httplib::Request& request, httplib::Response& response,
                        const httplib::ContentReader& reader) {
        complete({model_, request.path == chatPath, bodyOf(request, reader)}, response);
      });
    }
    set_exception_handler([](const httplib::Request&, httplib::Response& response, const auto& /*thrown*/) {
      const Problem problem = problemOf(std::current_exception());
      reply(response, problem.json(), problem.status);
    });
    set_error_handler(HandlerWithResponse([](const httplib::Request&, httplib::Response& response) {
      if (response.body.empty()) {
        const Problem problem = unreadable(response.status);
        reply(response, problem.json(), problem.status);
        response.set_header("Content-Length", std::to_string(response.body.size()));
      }
      // Otherwise the library would cut the body to the ranges that the client asked for.
      return HandlerResponse::Unhandled;
    }));
    set_tcp_nodelay(true);
    // By default it is SO_REUSEPORT, with which a second server would quietly take half of the requests.
    set_socket_options([](socket_t socket) {
      const int yes = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    });
  }

  /// Returns the socket.
  int open() {
    errno = 0;
    if (access.port == 0) {
      access.port = std::max(0, bind_to_any_port(access.host));
    } else {
      bind_to_port(access.host, access.port);
    }
    // The library's backlog is 5.
    if (svr_sock_ == INVALID_SOCKET || ::listen(svr_sock_, SOMAXCONN) != 0) {
      throw InputError("cannot listen on port {} of '{}': {}; give another --host or --port", access.port,
                       access.host, errno == 0 ? "no such host" : std::generic_category().message(errno));
    }
    return svr_sock_;
  }

  /// Until the socket is shut down. A connection has one request: the body of one that was refused is never
  /// read, and must not be taken for the next.
  void answerAll() {
    while (true) {
      const int socket = accept4(svr_sock_, nullptr, nullptr, SOCK_CLOEXEC);
      if (socket < 0 && errno == EINVAL) return;
      if (socket < 0) {
        std::this_thread::sleep_for(glance);
        continue;
      }
      Connection connection(socket);
      connection.allow(longestHead, timeForHead);
      client = &connection;
      try {
        answer(*this);
      } catch (const std::exception& problem) {
        report(problem);
      }
      client = nullptr;
    }
  }

  Access access;
  GenerationService& service;

 private:
  /// A template, since the library has more parameters from 0.18 on.
  template <class Self>
  static void answer(Self& self) {
    BoundedStream stream;
    bool closed = false;
    const auto afterHead = [](httplib::Request& request) {
      client->allow(2 * longestBody, timeForBody);
      request.ranges.clear();
      request.headers.erase("Accept-Encoding");
    };
    if constexpr (requires { self.process_request(stream, true, closed, afterHead); }) {
      self.process_request(stream, true, closed, afterHead);
    } else {
      self.process_request(stream, "", 0, "", 0, true, closed, afterHead);
    }
  }

  void authorize(const httplib::Request& request) const {
    if (access.key) {
      const std::string given = request.get_header_value("Authorization");
      const bool isRight = toLower(given).starts_with("bearer ") && matches(given.substr(7), *access.key);
      if (!isRight && request.path != "/health")
        throw Problem(401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'", "",
                      "invalid_api_key");
    } else if (request.has_header("Origin") || !isLoopback(hostOf(request.get_header_value("Host")))) {
      // A browser sends Origin with every POST, and a page whose name was pointed at loopback has it as Host.
      throw Problem(403, "without an API key, a request must have a loopback Host and no Origin");
    }
  }

  std::string describe(const httplib::Request& request, httplib::Response& response) const {
    const std::string& path = request.path;
    const bool completes = path == chatPath || path == textPath;
    if (!completes && path != "/health" && path != "/v1/models" && !path.starts_with(modelPath))
      throw Problem(404, fmt::format("there is no such path; there are {}, {}, /v1/models and /health",
                                     chatPath, textPath));
    if (completes || (request.method != "GET" && request.method != "HEAD")) {
      response.set_header("Allow", completes ? "POST" : "GET, HEAD");
      throw Problem(405, fmt::format("this path takes {}", completes ? "POST" : "GET"));
    }
    if (path == "/health") {
      const auto [running, waiting] = service.load();
      return fmt::format(R"({{"status":"ok","running":{},"waiting":{}}})", running, waiting);
    }
    if (path == "/v1/models") return model_.listJson();
    model_.expect(path.substr(modelPath.size()));
    return model_.json();
  }

  void complete(const openai::Call& call, httplib::Response& response) {
    const std::shared_ptr<GenerationService::Ticket> ticket =
        service.submit(call.request(), call.isStreamed());
    if (!ticket) throw Problem(429, "the queue is full; try again shortly", "", "rate_limit_exceeded");
    if (call.isStreamed()) {
      response.set_header("Cache-Control", "no-cache");
      response.set_chunked_content_provider("text/event-stream",
                                            [call, ticket](size_t, httplib::DataSink& sink) {
                                              sendEvents(call, *ticket, sink);
                                              return true;
                                            });
      return;
    }
    std::optional<Completion> completion;
    while (!(completion = ticket->wait(glance).completion)) {
      if (client->hasLeft())
        throw Problem(400, "the client closed its side of the connection before the answer");
    }
    reply(response, call.answer(*completion));
  }

  const openai::ServedModel& model_;
};

Server::Server(const Access& access, const openai::ServedModel& model, GenerationService& service)
    : http_(std::make_unique<Http>(access, model, service)) {
  access.check();
  listener = http_->open();
}

Server::~Server() {
  const int socket = listener;
  listener = -1;
  close(socket);
}

std::string Server::url() const {
  const auto& [host, port, key] = http_->access;
  return fmt::format("http://{}:{}/v1", host.find(':') == std::string::npos ? host : "[" + host + "]", port);
}

void Server::run(int64_t connections, const std::function<void()>& ready) {
  // The shutdown wakes every thread in `accept`. A second signal of the same kind ends the process as usual.
  for (const int number : {SIGINT, SIGTERM}) {
    const auto previous = std::signal(number, [](int caught) {
      shutdown(listener, SHUT_RDWR);
      std::signal(caught, SIG_DFL);
    });
    if (previous == SIG_IGN) std::signal(number, SIG_IGN);
  }
  std::vector<std::jthread> threads;
  std::jthread closer;
  std::exception_ptr failure;
  try {
    while (std::ssize(threads) < connections) threads.emplace_back([&] { http_->answerAll(); });
    ready();
    closer = std::jthread([&] {
      threads.clear();
      http_->service.close();
    });
  } catch (...) {
    failure = std::current_exception();
    shutdown(listener, SHUT_RDWR);
    http_->service.close();
  }
  http_->service.run();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace trestle::cli
