// Streams, events and the host, as vector clocks.
//
// Kernels really run at once, in the thread that launches them. The clocks say what a GPU would
// guarantee instead: one piece of work precedes another only if the other's clock covers it.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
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
};

struct Timeline {
  struct Queue {
    c10::DeviceIndex device;
    std::string name;
    Clock clock;
  };

  std::recursive_mutex mutex;  // of all the simulator's state
  std::vector<Queue> streams;
  Clock host;  // one for all threads: what any of them has seen finish
  std::vector<Activity*> observers;

  Timeline() {
    for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
      streams.push_back({device, "the default stream", {}});
    }
  }

  c10::Stream add_stream(c10::DeviceIndex device, const std::string& name = "") {
    c10::StreamId id = streams.size() - kDevices + 1;
    streams.push_back({device, name.empty() ? c10::str("stream ", id) : name, {}});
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

  void host_waits_for(const Clock& clock, const std::string& cause) {
    note_wait(cause);
    host.join(clock);
  }
};

// Never destroyed: tensors may outlive static destructors.
inline Timeline& timeline = *new Timeline;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(timeline.mutex) {}
};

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
