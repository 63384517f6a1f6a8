// One HTTP request, through libcurl.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace trestle {

struct HttpRequest {
  std::string url;
  std::string bearerToken;
  /// How long it may take to connect, and then go without a byte.
  int64_t patienceSeconds = 10;
  /// The first byte that is wanted. A server may send them all nonetheless.
  int64_t from = 0;
  /// Gets the body of a successful reply in pieces, each with its place in the whole, and may throw. Without
  /// it the request is a HEAD.
  std::function<void(std::string_view piece, int64_t place)> receive;
};

struct HttpReply {
  int64_t status = 0;
  /// By their names in lower case.
  std::map<std::string, std::string> headers;
  /// Where a redirection points, as a whole address. It is not followed.
  std::string location;

  /// Empty if there is none.
  std::string header(const std::string& name) const;
};

/// Throws Error, with the reason alone, if no whole reply comes.
HttpReply sendRequest(const HttpRequest& request);

}  // namespace trestle
