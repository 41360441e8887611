// What Python sees of the simulator.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "autocast.h"
#include "communicator.h"
#include "device.h"
#include "kernels.h"

namespace py = pybind11;

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace sim;
  module.def("register_device", register_device);
  module.def("let_transfers_end", let_transfers_end, py::call_guard<py::gil_scoped_release>());
  module.def("is_from_group_allocator", is_from_group_allocator);
  module.attr("DEVICES") = kDevices;
  module.def("get_random_state", [] { return std::pair(random_state.seed, random_state.offset); });
  module.def("set_random_state", [](uint64_t seed, uint64_t offset) { random_state = {seed, offset}; });

  py::class_<Activity>(module, "Activity")
      .def(py::init<>())
      .def_readonly("waits", &Activity::waits)
      .def_readonly("read_backs", &Activity::read_backs)
      .def_readonly("copies", &Activity::copies)
      .def_readonly("collectives", &Activity::collectives)
      .def("__enter__",
           [](Activity* activity) {
             Lock lock;
             return timeline.observers.emplace_back(activity);
           },
           py::return_value_policy::reference)
      .def("__exit__", [](Activity* activity, const py::args&) {
        Lock lock;
        auto& observers = timeline.observers;
        observers.erase(std::find(observers.begin(), observers.end(), activity));
      });

  py::object backend = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Communicator, c10::intrusive_ptr<Communicator>>(module, "Communicator", backend)
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, std::chrono::milliseconds>())
      .def_readonly("options", &Communicator::options)
      .def("_set_default_timeout", &Communicator::setTimeout);
}
