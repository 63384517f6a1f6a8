// Under models--OWNER--NAME, the cache has refs/main with a commit, snapshots/COMMIT/FILE as a link to
// blobs/ETAG, and an empty .no_exist/COMMIT/FILE for a file that the model lacks.
#include "convert/hub.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <ostream>

#include "convert/digest.h"
#include "formats/description.h"
#include "formats/partial_file.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

constexpr int mostRedirections = 10;
constexpr int mostTries = 5;
constexpr int64_t longestLine = 4096;

std::string variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

bool isOn(const char* name) {
  const std::string value = toLower(variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

fs::path pathVariable(const char* name, const fs::path& fallback) {
  const std::string value = variable(name, fallback.string());
  return value.starts_with("~/") ? variable("HOME", ".") + value.substr(1) : value;
}

fs::path home() {
  return pathVariable("HF_HOME", pathVariable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
}

/// 0 unless the text starts with one.
int64_t numberIn(const std::string& text) {
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return std::max<int64_t>(number, 0);
}

bool isThere(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// Empty if there is no such file.
std::string lineIn(const fs::path& path) {
  return isThere(path) ? std::string(trim(readFile(path, longestLine))) : "";
}

std::string token() {
  if (isOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string text(trim(variable("HF_TOKEN")));
  if (text.empty()) text = lineIn(pathVariable("HF_TOKEN_PATH", home() / "token"));
  if (text.find_first_of("\r\n") != std::string::npos)
    throw InputError("the Hugging Face token has more than one line");
  return text;
}

void makeFolderFor(const fs::path& file) {
  std::error_code problem;
  fs::create_directories(file.parent_path(), problem);
  if (problem)
    throw InputError("cannot create {}: {}; HF_HUB_CACHE can name another cache", file.parent_path().string(),
                     problem.message());
}

void writeLine(const fs::path& path, const std::string& text) {
  makeFolderFor(path);
  writeAtomically(path, [&](std::ostream& out) { out << text; });
}

/// A large file lies on another host, and the hub describes it in its redirection.
bool describesFile(const HttpReply& reply) {
  return reply.status == 200 || (!reply.location.empty() && !reply.header("x-linked-etag").empty());
}

std::string etagOf(const HttpReply& reply) {
  std::string etag = reply.header(reply.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

/// The hub's ETag is the SHA-256 of a large file, and Git's hash of a small one. A mirror's may be neither.
bool fitsEtag(const fs::path& path, const std::string& etag) {
  if (etag.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  const MappedFile file(path);
  if (etag.size() == 64) return digestOf("SHA256", {file.text()}) == etag;
  const std::string preface = fmt::format("blob {}", file.text().size()) + '\0';
  return etag.size() != 40 || digestOf("SHA1", {preface, file.text()}) == etag;
}

}  // namespace

bool isHubName(const std::string& text) {
  const size_t slash = text.find('/');
  constexpr std::array endings{".ini", ".safetensors", ".bin", ".json", ".gguf", ".onnx", ".tflite"};
  return slash != std::string::npos && isPlainName(text.substr(0, slash)) &&
         isPlainName(text.substr(slash + 1)) && text.find("--") == std::string::npos &&
         std::ranges::none_of(endings, [&](const char* ending) { return toLower(text).ends_with(ending); });
}

bool isHubFile(const std::string& text) {
  const fs::path path = text;
  return isHubName(path.parent_path()) && isPlainName(path.filename().string()) && !isThere(*path.begin());
}

HubModel::HubModel(const std::string& name, DownloadWatcher watcher)
    : ModelFiles(name),
      watcher_(std::move(watcher)),
      cache_(pathVariable("HF_HUB_CACHE", home() / "hub") / ("models--" + join(split(name, '/'), "--"))),
      endpoint_(variable("HF_ENDPOINT", "https://huggingface.co")),
      offline_(isOn("HF_HUB_OFFLINE")),
      commit_(lineIn(cache_ / "refs/main")) {
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  if (!endpoint_.starts_with("https://") && !endpoint_.starts_with("http://"))
    throw InputError("HF_ENDPOINT is '{}'; expected an address that starts with https:// or http://",
                     endpoint_);
  if (!isPlainName(commit_)) commit_.clear();
}

std::optional<fs::path> HubModel::find(const std::string& file) {
  const auto link = [&] { return cache_ / "snapshots" / commit_ / file; };
  const auto absence = [&] { return cache_ / ".no_exist" / commit_ / file; };
  if (!commit_.empty() && isThere(link())) return link();
  if (!commit_.empty() && isThere(absence())) return std::nullopt;

  const std::optional<HttpReply> head = ask(file);
  if (!head) {
    gaps_.push_back(file);
    return std::nullopt;
  }
  if (head->status == 404) {
    if (!commit_.empty()) writeLine(absence(), "");
    return std::nullopt;
  }
  const std::string etag = etagOf(*head);
  if (!isPlainName(etag)) throw Error("{} gave no usable ETag for {} of {}", endpoint_, file, name);
  if (commit_.empty()) fixCommit(*head);
  if (!isThere(cache_ / "blobs" / etag)) download(file, *head, cache_ / "blobs" / etag);

  makeFolderFor(link());
  std::error_code problem;
  // Only one that leads nowhere is replaced. Where there is none, another process may be about to make it.
  if (fs::is_symlink(link(), problem) && !isThere(link())) fs::remove(link(), problem);
  fs::create_symlink(fs::path("../../blobs") / etag, link(), problem);
  if (!isThere(link())) throw Error("cannot create the link {}: {}", link().string(), problem.message());
  return link();
}

void HubModel::fixCommit(const HttpReply& reply) {
  const std::string commit = reply.header("x-repo-commit");
  if (!isPlainName(commit))
    throw Error("{} gave no usable commit for {}; is it a Hugging Face hub?", endpoint_, name);
  commit_ = commit;
  writeLine(cache_ / "refs/main", commit_);
}

std::optional<HttpReply> HubModel::ask(const std::string& file) {
  if (offline_ || !trouble_.empty()) return std::nullopt;
  try {
    HttpReply reply = follow(file, {.bearerToken = token()});
    // With a 404 the hub also says that a whole model or revision is gone, which is not known of one file.
    const std::string code = reply.header("x-error-code");
    if (describesFile(reply) ||
        (reply.status == 404 && !commit_.empty() && (code.empty() || code == "EntryNotFound")))
      return reply;
    refusal_ = reply.status;
    trouble_ = fmt::format("{} answered with status {}", endpoint_, reply.status);
  } catch (const InputError&) {
    throw;
  } catch (const Error& problem) {
    trouble_ = fmt::format("{} cannot be reached: {}", endpoint_, problem.what());
  }
  return std::nullopt;
}

HttpReply HubModel::follow(const std::string& file, HttpRequest request) const {
  const std::string origin = endpoint_.substr(0, endpoint_.find('/', endpoint_.find("//") + 2)) + "/";
  const std::string secret = request.bearerToken;
  request.url = fmt::format("{}/{}/resolve/{}/{}", endpoint_, name, commit_.empty() ? "main" : commit_, file);
  if (const int64_t seconds = numberIn(variable("HF_HUB_DOWNLOAD_TIMEOUT")); seconds > 0)
    request.patienceSeconds = std::min<int64_t>(seconds, 3600);
  for (int hop = 0; hop <= mostRedirections; ++hop) {
    request.bearerToken = request.url.starts_with(origin) ? secret : "";
    HttpReply reply = sendRequest(request);
    if (reply.location.empty() || (!request.receive && describesFile(reply))) return reply;
    if (!reply.location.starts_with("https://") &&
        !(origin.starts_with("http://") && reply.location.starts_with("http://")))
      throw Error("it redirects to an address that is not https");
    request.url = reply.location;
  }
  throw Error("it redirects more than {} times", mostRedirections);
}

void HubModel::fetchRest(const std::string& file, int64_t size, PartialFile& partial) const {
  const auto receive = [&](std::string_view piece, int64_t place) {
    if (place < partial.size()) partial.clear();
    if (size > 0 && place + std::ssize(piece) > size) {
      partial.clear();
      throw Error("more came than its {} bytes", size);
    }
    partial.append(piece);
    if (watcher_) watcher_(file, partial.size(), size);
  };
  const HttpReply reply = follow(file, {.bearerToken = token(), .from = partial.size(), .receive = receive});
  if (reply.status == 416) partial.clear();  // The server has no such part, and never will.
  if (reply.status != 200 && reply.status != 206) throw Error("the status is {}", reply.status);
  if (partial.size() < size) throw Error("only {} of its {} bytes came", partial.size(), size);
}

void HubModel::download(const std::string& file, const HttpReply& head, const fs::path& blob) const {
  const int64_t size = numberIn(head.header(head.status == 200 ? "content-length" : "x-linked-size"));
  makeFolderFor(blob);
  PartialFile partial(blob);
  if (isThere(blob)) return;
  if (partial.size() > size) partial.clear();
  if (watcher_) watcher_(file, 0, size);
  for (int tries = 1; partial.size() < size || partial.size() == 0; ++tries) {
    const int64_t before = partial.size();
    try {
      fetchRest(file, size, partial);
      break;
    } catch (const Error& problem) {
      if (size == 0) partial.clear();
      if (partial.size() > before && tries < mostTries) continue;
      throw Error("cannot download {} of {}: {}{}", file, name, problem.what(),
                  partial.size() > 0 ? "; the next run goes on from there" : "");
    }
  }
  if (!fitsEtag(partial.path(), blob.filename())) {
    partial.clear();
    throw Error("cannot download {} of {}: what came does not have the hash {}, and is dropped", file, name,
                blob.filename().string());
  }
  partial.complete();
}

void HubModel::throwMissing(const std::string& file, const std::string& remedy) const {
  if (std::ranges::count(gaps_, file) == 0) ModelFiles::throwMissing(file, remedy);
  const std::string what = commit_.empty()
                               ? fmt::format("{} is not a file, a folder or a model in the cache", name)
                               : fmt::format("{} of {} is not in the cache", file, name);
  if (offline_) throw InputError("{}, and HF_HUB_OFFLINE is set", what);
  if (refusal_ != 401 && refusal_ != 403 && refusal_ != 404) throw Error("{}, and {}", what, trouble_);
  throw InputError("{}, and {}; check the name, and for a private or gated model set HF_TOKEN", what,
                   trouble_);
}

void HubModel::warnOfGaps() const {
  if (!trouble_.empty()) warn(fmt::format("{}, so {} goes without any {}", trouble_, name, join(gaps_)));
}

}  // namespace trestle
