// Streams, events and the host, as vector clocks.
//
// Kernels really run at once, in the thread that launches them. The clocks say what a GPU would
// guarantee instead: one piece of work precedes another only if the other's clock covers it.
// Only transfers between ranks run later, and a kernel that is ordered after one waits for it.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <future>
#include <list>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 8;

// An index into every clock. The first `kDevices` are the devices' default streams.
using StreamKey = size_t;

inline StreamKey key_of(const c10::Stream& stream) {
  return stream.id() ? kDevices + stream.id() - 1 : stream.device_index();
}

// A place in one stream's sequence of kernels.
struct Moment {
  StreamKey stream;
  uint64_t tick;
};

class Clock {
 public:
  bool covers(Moment moment) const {
    return moment.stream < ticks_.size() && ticks_[moment.stream] >= moment.tick;
  }

  bool covers(const Clock& other) const {
    for (StreamKey stream = 0; stream < other.ticks_.size(); ++stream) {
      if (other.ticks_[stream] && !covers(Moment{stream, other.ticks_[stream]})) return false;
    }
    return true;
  }

  void join(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (StreamKey stream = 0; stream < other.ticks_.size(); ++stream) {
      ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
    }
  }

  Moment advance(StreamKey stream) {
    ticks_.resize(std::max(ticks_.size(), stream + 1));
    return {stream, ++ticks_[stream]};
  }

 private:
  std::vector<uint64_t> ticks_;
};

// What the host has asked of the device, by cause.
struct Activity {
  std::vector<std::string> waits;       // the host stood still
  std::vector<std::string> read_backs;  // it took data or a status, with or without waiting
  std::vector<std::pair<std::string, int>> collectives;  // each with its stream's priority
  std::vector<std::tuple<std::string, size_t, std::string>> copies;  // over PCIe: the way, the bytes, the stream
};

using Done = std::shared_future<void>;

inline bool is_ready(const Done& done) { return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

struct Timeline {
  struct Queue {
    c10::DeviceIndex device;
    std::string name;
    int priority;
    Clock clock;
  };

  std::recursive_mutex mutex;  // of all the simulator's state
  std::vector<Queue> streams;
  Clock host;  // one for all threads: what any of them has seen finish
  std::vector<Activity*> observers;
  std::list<std::pair<Moment, Done>> transfers;  // that may still be under way

  Timeline() {
    for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
      streams.push_back({device, "the default stream", 0, {}});
    }
  }

  c10::Stream add_stream(c10::DeviceIndex device, int priority, const std::string& name = "") {
    c10::StreamId id = streams.size() - kDevices + 1;
    streams.push_back({device, name.empty() ? c10::str("stream ", id) : name, priority, {}});
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kDeviceType, device), id);
  }

  // All that is done before the next kernel of `stream` starts.
  Clock& before(StreamKey stream) {
    streams[stream].clock.join(host);
    return streams[stream].clock;
  }

  void note_wait(const std::string& cause) {
    for (auto* observer : observers) observer->waits.push_back(cause);
  }

  void note_read_back(const std::string& cause) {
    for (auto* observer : observers) observer->read_backs.push_back(cause);
  }

  void note_collective(std::string_view name, StreamKey stream) {
    for (auto* observer : observers) observer->collectives.emplace_back(name, streams[stream].priority);
  }

  std::vector<Done> unfinished_transfers(const Clock& clock) {
    transfers.remove_if([](const auto& transfer) { return is_ready(transfer.second); });
    std::vector<Done> covered;
    for (const auto& [moment, done] : transfers) {
      if (clock.covers(moment)) covered.push_back(done);
    }
    return covered;
  }

  // The host learns that all of `clock` is done, if it is.
  bool poll(const Clock& clock) {
    if (!unfinished_transfers(clock).empty()) return false;
    host.join(clock);
    return true;
  }
};

// Never destroyed: tensors may outlive static destructors.
inline Timeline& timeline = *new Timeline;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(timeline.mutex) {}
};

inline Clock clock_of(const c10::Stream& stream) {
  Lock lock;
  return timeline.before(key_of(stream));
}

// A GPU's stream would stand still here. The thread does so in its place, which is not counted as
// a wait of the host. The caller must not hold the lock, so that other threads go on.
inline void finish_transfers(const Clock& clock) {
  std::vector<Done> unfinished;
  {
    Lock lock;
    unfinished = timeline.unfinished_transfers(clock);
  }
  for (const Done& done : unfinished) done.wait();
}

inline void host_waits_for(const Clock& clock, const std::string& cause) {
  finish_transfers(clock);
  Lock lock;
  timeline.note_wait(cause);
  timeline.host.join(clock);
}

c10::Device current_device();
c10::Stream current_stream(c10::DeviceIndex device);

// The program may swallow an exception, so each finding also goes to a file for the test to read.
inline void log_finding(const std::string& finding) {
  if (const char* path = std::getenv("SIM_FINDINGS")) {
    std::ofstream(path, std::ios::app) << finding + "\n";
  }
}

[[noreturn]] inline void report(const std::string& finding) {
  log_finding(finding);
  C10_THROW_ERROR(Error, finding);
}

}  // namespace sim
