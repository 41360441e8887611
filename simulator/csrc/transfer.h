// What a communicator has issued, carried out over gloo by a thread that is its watchdog too.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <sys/resource.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstring>
#include <deque>
#include <iostream>
#include <thread>

#include "memory.h"

namespace sim {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Transfer;

// One call. `run` gets flat host aliases of the inputs and outputs.
struct Operation {
  std::string_view name;
  std::string detail;  // what all ranks must agree on
  Tensors inputs, outputs;
  std::function<void(Transfer&, const Tensors&, const Tensors&)> run;
  std::optional<int> peer;  // of a send or a receive, which has no `run`
};

// One call or one batch. Its time runs from its issue, as with NCCL.
class Transfer {
 public:
  Transfer(c10::intrusive_ptr<c10d::Backend> gloo, std::string group, std::chrono::milliseconds timeout)
      : gloo_(std::move(gloo)),
        group_(std::move(group)),
        timeout_(timeout),
        deadline_(std::chrono::steady_clock::now() + timeout) {}

  // It raises nothing: any failure ends the process.
  void run(const std::vector<Operation>& operations, const std::vector<Done>& earlier, int device) {
    at::RecordFunctionGuard unobserved(false);
    auto subject = c10::str("Watchdog: ", operations[0].name, " on rank ", gloo_->getRank(), " of group ", group_);
    auto late = c10::str(subject, " did not end within ", timeout_.count(), " ms.");
    for (const Done& done : earlier) {
      if (done.wait_until(deadline_) == std::future_status::timeout) end_process(late);
    }
    try {
      move_bytes(operations, device);
    } catch (const c10::Error& fault) {
      end_process(c10::str(subject, " failed. ", fault.what_without_backtrace()));
    } catch (const std::exception& lost) {
      std::this_thread::sleep_until(deadline_);  // gloo notices a dead peer at once, and NCCL need not
      end_process(c10::str(late, " ", lost.what()));
    }
  }

  // Flat tensors, each with its peer. Those between two ranks are matched in order.
  void swap(const std::vector<std::pair<int, Tensor>>& sends, const std::vector<std::pair<int, Tensor>>& receives) {
    std::vector<WorkPtr> works;
    std::deque<Tensor> to_self;
    for (const auto& [peer, tensor] : sends) {
      Tensors message{tensor.view(at::kByte)};
      if (peer == gloo_->getRank()) to_self.push_back(message[0]);
      else if (tensor.numel()) works.push_back(gloo_->send(message, peer, 0));
    }
    for (const auto& [peer, tensor] : receives) {
      Tensors message{tensor.view(at::kByte)};
      if (peer == gloo_->getRank()) {
        TORCH_CHECK(!to_self.empty(), "a rank receives from itself what it does not send");
        std::memmove(message[0].data_ptr(), to_self.front().data_ptr(), message[0].numel());
        to_self.pop_front();
      } else if (tensor.numel()) {
        works.push_back(gloo_->recv(message, peer, 0));
      }
    }
    for (auto& work : works) work->wait(time_left());
  }

  // Each rank's `outgoing[r]` lands in rank r's `incoming`. Undefined tensors are skipped.
  void all_to_all(const Tensors& outgoing, const Tensors& incoming) {
    auto by_peer = [](const Tensors& tensors) {
      std::vector<std::pair<int, Tensor>> messages;
      for (size_t peer = 0; peer < tensors.size(); ++peer) {
        if (tensors[peer].defined()) messages.emplace_back(peer, tensors[peer]);
      }
      return messages;
    };
    swap(by_peer(outgoing), by_peer(incoming));
  }

 private:
  std::chrono::milliseconds time_left() const {
    auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - std::chrono::steady_clock::now());
    return std::max(left, std::chrono::milliseconds(1));  // gloo takes zero for its own timeout
  }

  // NCCL pairs collectives by their order alone, and hangs or corrupts if they differ.
  void insist_alike(const std::string& signature, int device) {
    constexpr int64_t kLength = 256;
    int size = gloo_->getSize();
    Tensor ours = at::zeros(kLength, at::kByte), theirs = at::empty({size, kLength}, at::kByte);
    auto text = c10::str(signature.substr(0, kLength - 32), " #", std::hash<std::string>()(signature) % 9973);
    // As for NCCL, ranks with different NCCL_HOSTIDs are on different hosts, and so share no card.
    const char* host = std::getenv("NCCL_HOSTID");
    const size_t card = std::hash<std::string>()(c10::str(device, " of ", host ? host : ""));
    std::memcpy(ours.data_ptr(), &card, sizeof card);
    text.copy(static_cast<char*>(ours.data_ptr()) + sizeof card, text.size());
    all_to_all(Tensors(size, ours), theirs.unbind());
    for (int peer = 0; peer < size; ++peer) {
      const char* row = static_cast<const char*>(theirs[peer].const_data_ptr());
      if (text != row + sizeof card) {
        report(c10::str("Mismatch: rank ", gloo_->getRank(), " issued ", text, ", where rank ", peer,
                        " issued ", row + sizeof card, "."));
      }
      TORCH_CHECK_WITH(DistBackendError, peer == gloo_->getRank() || std::memcmp(row, &card, sizeof card),
                       "Duplicate GPU detected: rank ", gloo_->getRank(), " and rank ", peer, " are both on device ",
                       device);
    }
  }

  void move_bytes(const std::vector<Operation>& operations, int device) {
    std::vector<std::pair<int, Tensor>> sends, receives;
    for (const Operation& operation : operations) {
      if (!operation.peer) {
        insist_alike(c10::str(operation.name, operation.detail), device);
        operation.run(*this, operation.inputs, operation.outputs);
      } else if (operation.inputs.empty()) {
        receives.emplace_back(*operation.peer, operation.outputs[0]);
      } else {
        sends.emplace_back(*operation.peer, operation.inputs[0]);
      }
    }
    swap(sends, receives);
  }

  [[noreturn]] static void end_process(const std::string& reason) {
    std::cerr << reason + " Ending the process.\n";
    rlimit no_core_file{};
    setrlimit(RLIMIT_CORE, &no_core_file);
    std::abort();
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::string group_;
  std::chrono::milliseconds timeout_;
  std::chrono::steady_clock::time_point deadline_;
};

// At exit. The wait is short, or a rank that has crashed would hang on its last call.
inline void let_transfers_end() {
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  decltype(timeline.transfers) transfers;
  {
    Lock lock;
    transfers = timeline.transfers;
  }
  for (const auto& [_, done] : transfers) done.wait_until(deadline);
}

}  // namespace sim
