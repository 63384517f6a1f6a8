#include "convert/http.h"

#include <curl/curl.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "engine/library.h"
#include "formats/description.h"
#include "graph/error.h"
#include "graph/version.h"

namespace trestle {
namespace {

struct Curl {
  Library library{"libcurl.so.4"};
  decltype(&curl_easy_init) create = library.find<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_setopt) set = library.find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = library.find<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_getinfo) get = library.find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_cleanup) destroy = library.find<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  CURLcode started = library.find<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT);
};

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

struct Transfer {
  const HttpRequest& request;
  CURL* handle;
  HttpReply reply;
  /// An exception must not pass through the C library.
  std::exception_ptr failure;
  int64_t received = 0;

  int64_t status() const {
    long code = 0;
    curl().get(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  void takeHeader(std::string_view line) {
    const size_t colon = line.find(':');
    if (colon != std::string_view::npos)
      reply.headers[toLower(line.substr(0, colon))] = trim(line.substr(colon + 1));
  }

  void takeBody(std::string_view piece) {
    const bool isPart = status() == 206;
    if (isPart && !reply.header("content-range").starts_with(fmt::format("bytes {}-", request.from)))
      throw Error("another part came than was asked for");
    if (isPart || status() == 200) request.receive(piece, received + (isPart ? request.from : 0));
    received += std::ssize(piece);
  }
};

template <auto take>
size_t callback(char* data, size_t /*one*/, size_t size, void* context) noexcept {
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    (transfer.*take)({data, size});
    return size;
  } catch (...) {
    transfer.failure = std::current_exception();
    return 0;
  }
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpReply sendRequest(const HttpRequest& request) {
  std::array<char, CURL_ERROR_SIZE> reason{};
  const std::unique_ptr<CURL, decltype(Curl::destroy)> handle(curl().create(), curl().destroy);
  if (curl().started != CURLE_OK || !handle) throw Error("libcurl cannot start");
  Transfer transfer{request, handle.get()};
  const auto set = [&](CURLoption option, auto value) { curl().set(handle.get(), option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
  set(CURLOPT_USERAGENT, "trestle/" TRESTLE_VERSION);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_CONNECTTIMEOUT, long{request.patienceSeconds});
  set(CURLOPT_LOW_SPEED_TIME, long{request.patienceSeconds});
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_HEADERFUNCTION, &callback<&Transfer::takeHeader>);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, &callback<&Transfer::takeBody>);
  set(CURLOPT_WRITEDATA, &transfer);
  if (request.from > 0) set(CURLOPT_RANGE, fmt::format("{}-", request.from).c_str());
  if (const char* certificates = std::getenv("SSL_CERT_FILE")) set(CURLOPT_CAINFO, certificates);
  if (!request.bearerToken.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.bearerToken.c_str());
  }

  const CURLcode result = curl().perform(handle.get());
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (result != CURLE_OK) throw Error("{} (libcurl's error {})", reason.data(), static_cast<int>(result));
  const char* location = nullptr;
  curl().get(handle.get(), CURLINFO_REDIRECT_URL, &location);
  transfer.reply.location = location != nullptr ? location : "";
  transfer.reply.status = transfer.status();
  return std::move(transfer.reply);
}

}  // namespace trestle
