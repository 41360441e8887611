// What torch asks of an accelerator's runtime: devices, streams, events and pinned memory.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

// As on a GPU, each new thread starts on the first device and on the default streams.
inline thread_local c10::DeviceIndex device_of_thread = 0;
inline thread_local c10::StreamId streams_of_thread[kDevices] = {};

c10::Device current_device() { return {kDeviceType, device_of_thread}; }

c10::Stream current_stream(c10::DeviceIndex device) {
  if (device < 0) device = device_of_thread;
  return c10::Stream(c10::Stream::UNSAFE, {kDeviceType, device}, streams_of_thread[device]);
}

class Runtime final : public c10::impl::DeviceGuardImplInterface {
  struct Event {
    Clock clock;
    bool polled = false;
  };

  static c10::DeviceIndex index_of(c10::Device device) {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal ", static_cast<int>(device.index()));
    return device.has_index() ? device.index() : device_of_thread;
  }

 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { device_of_thread = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    return {kDeviceType, std::exchange(device_of_thread, index_of(device))};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(index_of(device)); }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kDeviceType, index_of(device)});
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    Lock lock;
    return timeline.add_stream(index_of(device), priority);
  }

  // Futures take one for each callback, so the pool must not grow.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    constexpr size_t kPooled = 4;
    static auto& pooled = *new std::map<std::tuple<c10::DeviceIndex, bool, size_t>, c10::Stream>;
    static size_t taken = 0;
    Lock lock;
    std::tuple place(index_of(device), high_priority, taken++ % kPooled);
    if (!pooled.count(place)) pooled.emplace(place, timeline.add_stream(index_of(device), high_priority ? -1 : 0));
    return pooled.at(place);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = current_stream(stream.device_index());
    streams_of_thread[stream.device_index()] = stream.id();
    return previous;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {timeline.before(key_of(stream))};
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void block(void* event, const c10::Stream& stream) const override {
    Lock lock;
    if (event) timeline.before(key_of(stream)).join(static_cast<Event*>(event)->clock);
  }

  // Work that the host has not waited for is unfinished at the first look, and done at the next,
  // unless a transfer holds it up.
  bool queryEvent(void* opaque) const override {
    if (!opaque) return true;
    Lock lock;
    auto& event = *static_cast<Event*>(opaque);
    timeline.note_read_back("Event.query");
    if (std::exchange(event.polled, true)) timeline.poll(event.clock);
    return timeline.host.covers(event.clock);
  }

  bool queryStream(const c10::Stream& stream) const override {
    Lock lock;
    const Clock& clock = timeline.before(key_of(stream));
    bool done = timeline.host.covers(clock);
    timeline.note_read_back("Stream.query");
    if (done) return true;
    static auto& polled = *new std::map<StreamKey, Clock>;
    Clock& seen = polled[key_of(stream)];
    timeline.poll(std::exchange(seen, clock));
    return timeline.host.covers(clock);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(Clock(static_cast<Event*>(event)->clock), "Event.synchronize");
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits_for(clock_of(stream), "Stream.synchronize");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    Clock all;
    {
      Lock lock;
      for (const auto& queue : timeline.streams) {
        if (queue.device == index_of({kDeviceType, device})) all.join(queue.clock);
      }
    }
    host_waits_for(all, "synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_allocator().recordStream(memory, stream);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return device_of_thread; }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return Runtime().exchangeDevice({kDeviceType, device}).index();
  }

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

inline void register_device() {
  static c10::impl::DeviceGuardImplRegistrar runtime(kDeviceType, new Runtime);
  c10::SetAllocator(kDeviceType, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace sim
