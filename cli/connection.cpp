#include "cli/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace trestle::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds patienceWithReader = 30s;

bool happens(int socket, short events, Clock::time_point deadline) {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    pollfd wanted{socket, events, 0};
    const int count = poll(&wanted, 1, static_cast<int>(std::max(left, 0ms).count()));
    if (count >= 0 || errno != EINTR) return count > 0;
  }
}

}  // namespace

Connection::~Connection() {
  // To close with a body unread would reset the connection, and the client might lose the answer.
  shutdown(socket_, SHUT_WR);
  allow(0, 2s);
  while (receive() > 0) continue;
  close(socket_);
}

void Connection::allow(int64_t bytes, std::chrono::seconds time) {
  allowed_ = bytes;
  deadline_ = Clock::now() + time;
}

int64_t Connection::receive() {
  if (isLate() || !happens(socket_, POLLIN, deadline_)) return -1;
  return recv(socket_, buffer_.data(), buffer_.size(), MSG_DONTWAIT);
}

int64_t Connection::read(std::span<char> bytes) {
  if (sentTooMuch()) return -1;
  if (unread_.empty()) {
    const int64_t count = receive();
    if (count <= 0) return count;
    unread_ = std::span(buffer_).first(count);
  }
  const int64_t count = std::min({std::ssize(bytes), std::ssize(unread_), allowed_});
  std::ranges::copy(unread_.first(count), bytes.begin());
  unread_ = unread_.subspan(count);
  allowed_ -= count;
  return count;
}

int64_t Connection::write(std::span<const char> bytes) const {
  if (!happens(socket_, POLLOUT, Clock::now() + patienceWithReader)) return -1;
  return send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

bool Connection::hasLeft() const { return happens(socket_, POLLRDHUP, Clock::now()); }

}  // namespace trestle::cli
