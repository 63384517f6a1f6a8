#include "engine/ranks.h"

#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "engine/library.h"
#include "engine/system.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr std::string_view theEnd = "the end of the program";
constexpr std::string_view aFailure = "a failure";
/// How long a rank that has failed waits to hear whether the others have too.
constexpr int patience = 2;

Ranks* started = nullptr;

int numberIn(const char* variable, int fallback = 0) {
  const char* text = std::getenv(variable);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : fallback;
}

/// 0 outside a launcher. A Slurm step of one task may be a shell, whose commands cannot all start MPI.
int launchedCount() {
  if (numberIn("TRESTLE_MPI", 1) == 0) return 0;
  const int tasks = numberIn("PMI_SIZE", numberIn("SLURM_STEP_NUM_TASKS"));
  return numberIn("OMPI_COMM_WORLD_SIZE", tasks > 1 ? tasks : 0);
}

class Alone final : public Transport {
 public:
  void run(const Exchange& exchange) override {
    if (exchange.from != exchange.to)
      std::memcpy(exchange.to, exchange.from, byteSize(exchange.dtype, exchange.count));
  }
  uint64_t post(const Exchange& exchange) override {
    run(exchange);
    return 1;
  }
  void await(uint64_t /*ticket*/) override {}
  bool gather(const void* own, void* all, int bytes, double /*seconds*/) override {
    std::memcpy(all, own, bytes);
    return true;
  }
  void finish() override {}
};

Transport* connect(int expected) {
  const std::filesystem::path module =
      Library::ownFolder() / fmt::format("libtrestle_mpi{}", os::libraryExtension());
  Transport* (*create)() = nullptr;
  try {
    if (!exists(module))
      throw Error("Trestle was built without MPI; install Open MPI, and configure with -Dmpi=enabled");
    create = Library(module).find<Transport*()>("trestleConnect");
    if (create == nullptr) throw Error("{} is not from this build", module.string());
  } catch (const Error& error) {
    throw Error(
        "a launcher started this process, but it cannot reach other ranks: {}. To run each process "
        "by itself, set TRESTLE_MPI=0",
        error.what());
  }
  Transport* transport = create();
  if (transport->size != expected) {
    throw Error(
        "the launcher started {} processes, but MPI sees {}; with Slurm, use srun --mpi=pmix. To run "
        "each process by itself, set TRESTLE_MPI=0",
        expected, transport->size);
  }
  return transport;
}

uint64_t hashOf(std::string_view text) { return std::hash<std::string_view>()(text); }

std::string_view lineAround(std::string_view text, size_t place) {
  const size_t first = place == 0 ? 0 : text.rfind('\n', place - 1) + 1;
  return first < text.size() ? text.substr(first, text.find('\n', first) - first) : "nothing more";
}

}  // namespace

/// All meetings have one size, so that ranks which have drifted apart still hear each other.
struct Ranks::Record {
  std::array<char, 56> text{};
  uint64_t value = 0;

  std::string_view occasion() const { return text.data(); }
  bool leaves() const { return occasion() == theEnd || occasion() == aFailure; }
};

std::string checksum(std::span<const std::byte> bytes) {
  return fmt::format("checksum {:x}", hashOf(asText(bytes)));
}

bool Ranks::areLaunched() {
  static const bool launched = launchedCount() > 0;
  return launched;
}

Ranks& Ranks::world() {
  static auto* const ranks = new Ranks;  // Needed until the process ends.
  return *ranks;
}

Ranks::Ranks() : transport_(areLaunched() ? connect(launchedCount()) : new Alone) {
  if (!areLaunched()) return;
  started = this;
  if (rank() > 0) setWarningHandler([](const std::string&) {});
  static const int64_t process = os::processId();
  const auto atExit = [](int status) {
    if (os::processId() == process) started->leave(status != 0, 0);
  };
  if (transport_->ownsMpi) os::atExit(atExit);
}

std::vector<Ranks::Record> Ranks::call(std::string_view occasion, uint64_t value, double seconds) {
  auto records = std::make_unique<std::vector<Record>>(size() + 1);
  Record& own = records->back();
  occasion.copy(own.text.data(), own.text.size() - 1);
  own.value = value;
  if (transport_->gather(&own, records->data(), sizeof own, seconds))
    return {records->begin(), records->end() - 1};
  std::ignore = records.release();  // A late rank would still write to them.
  return {};
}

std::vector<uint64_t> Ranks::meet(std::string_view occasion, uint64_t value) {
  if (!ended_.empty()) throw Error("{}", ended_);
  const std::vector<Record> records = call(occasion, value, HUGE_VAL);
  std::vector<uint64_t> values;
  for (const Record& record : records) {
    if (record.occasion() == aFailure) {
      deserted_ = true;
      ended_ = fmt::format("rank {} has failed", values.size());
    } else if (record.occasion() != records[0].occasion() && ended_.empty()) {
      ended_ = fmt::format("rank 0 is at {}, but rank {} at {}; every rank must make the same calls",
                           records[0].occasion(), values.size(), record.occasion());
    }
    values.push_back(record.value);
  }
  if (!ended_.empty()) throw Error("{}", ended_);
  return values;
}

// A rank that exits without finishing MPI has the launcher end the others, wherever they are waiting.
std::vector<Ranks::Record> Ranks::leave(bool failed, uint64_t value) {
  if (!ended_.empty()) return {};
  ended_ = "the ranks have parted";
  try {
    std::vector<Record> records = call(failed ? aFailure : theEnd, value, failed ? patience : HUGE_VAL);
    if (records.empty() || !std::ranges::all_of(records, &Record::leaves)) return {};
    transport_->finish();
    return records;
  } catch (const Error&) {
    return {};  // Some rank is dead.
  }
}

std::string Ranks::lastWords(const std::string& error) {
  if (started == nullptr || started->size() == 1) return error;
  if (started->deserted_) {
    // So that the job ends with the status of the rank that failed.
    std::this_thread::sleep_for(std::chrono::seconds(patience));
    return "";
  }
  const std::vector<Record> records = started->leave(true, hashOf(error));
  const auto isSame = [&](const Record& record) { return record.value == hashOf(error); };
  if (!records.empty() && std::ranges::all_of(records, isSame)) return started->rank() == 0 ? error : "";
  return fmt::format("rank {}: {}", started->rank(), error);
}

uint64_t Ranks::unite(std::string_view occasion, uint64_t flags) {
  if (size() == 1) return flags;
  for (const uint64_t other : meet(occasion, flags)) flags |= other;
  return flags;
}

std::vector<std::string> Ranks::gather(std::string_view occasion, std::string_view bytes) {
  const std::vector<uint64_t> sizes = meet(occasion, bytes.size());
  const size_t pitch = std::ranges::max(sizes);
  std::string own(bytes);
  own.resize(pitch);
  std::string all(pitch * sizes.size(), '\0');
  transport_->run(
      {Exchange::Kind::allGather, DType::u8, own.data(), all.data(), static_cast<int64_t>(pitch)});
  std::vector<std::string> parts;
  for (const uint64_t length : sizes) parts.push_back(all.substr(parts.size() * pitch, length));
  return parts;
}

void Ranks::sum(std::string_view occasion, std::span<double> values) {
  const std::vector<std::string> parts = gather(occasion, asText(std::as_bytes(values)));
  if (std::ranges::any_of(parts, [&](const std::string& part) { return part.size() != parts[0].size(); }))
    throw InputError("the ranks have different counts of numbers to add up at {}", occasion);
  std::ranges::fill(values, 0);
  std::vector<double> terms(values.size());
  for (const std::string& part : parts) {
    std::ranges::copy(part, reinterpret_cast<char*>(terms.data()));
    std::ranges::transform(values, terms, values.begin(), std::plus());
  }
}

void Ranks::agree(std::string_view subject, const std::vector<std::string>& facts) {
  const std::string text = join(facts, "\n") + "\n";
  const std::vector<uint64_t> hashes = meet(subject, hashOf(text));
  const auto other = std::ranges::find_if(hashes, [&](uint64_t hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return;
  const std::vector<std::string> texts = gather(subject, text);
  const std::string& theirs = texts[other - hashes.begin()];
  const size_t place = std::ranges::mismatch(texts[0], theirs).in1 - texts[0].begin();
  throw InputError("the ranks disagree on {}: rank 0 has '{}', but rank {} has '{}'", subject,
                   lineAround(texts[0], place), other - hashes.begin(), lineAround(theirs, place));
}

void Ranks::onFirst(std::string_view occasion, const std::function<void()>& action) {
  if (size() == 1) {
    action();
    return;
  }
  meet(occasion, 0);
  std::string outcome;  // A letter for the kind of error, and its message.
  try {
    if (rank() == 0) action();
  } catch (const InputError& problem) {
    outcome = std::string("i") + problem.what();
  } catch (const std::exception& problem) {
    outcome = std::string("e") + problem.what();
  }
  outcome = gather(occasion, outcome)[0];
  if (outcome.starts_with('i')) throw InputError("{}", outcome.substr(1));
  if (!outcome.empty()) throw Error("{}", outcome.substr(1));
}

}  // namespace trestle
