#include "generated.h"

namespace trestle::opencl {

bool Generated::claim(plugin::Device& device, TrestleCall& call) {
  const auto& own = static_cast<Device&>(device);
  return own.codegen->claim(&own.target, &call) != 0;
}

Generated::Generated(Stream& stream, const TrestleCall& call) : stream_(stream) {
  const TrestleCodegen& codegen = *stream.device.codegen;
  const TrestleRoutine* routine = nullptr;
  TrestleError error;
  if (codegen.generate(&stream.device.target, &stream.options, &call, &routine, &error) != TRESTLE_OK)
    throw std::runtime_error(error.message);
  const std::unique_ptr<const TrestleRoutine, decltype(codegen.destroy)> owner(routine, codegen.destroy);
  name = routine->name;
  workspaceBytes = routine->workspace_bytes;
  // The target is not coherent, so the last address is the workspace: there are no counters.
  const int addresses = call.input_count + call.output_count + 1;
  for (const auto& [text, blocks, threads] : std::span(routine->steps, routine->step_count)) {
    steps_.push_back({stream.programs.add(text, addresses), static_cast<size_t>(blocks * threads),
                      static_cast<size_t>(threads)});
  }
}

void Generated::prepare(const TrestleLaunch& /*launch*/) {
  for (Step& step : steps_) {
    if (!step.kernel) step.kernel = step.function.instantiate();
  }
}

void Generated::run(const TrestleLaunch& launch) {
  for (const Step& step : steps_) {
    cl_uint index = 0;
    const auto pass = [&](const TrestleMemory* first, int count) {
      for (const auto& [buffer, offset] : std::span(first, count)) {
        check(clSetKernelArg(step.kernel.get(), index++, sizeof buffer, static_cast<const void*>(&buffer)),
              "passing a buffer");
        check(clSetKernelArg(step.kernel.get(), index++, sizeof offset, &offset), "passing an offset");
      }
    };
    pass(launch.inputs, launch.call->input_count);
    pass(launch.outputs, launch.call->output_count);
    pass(&launch.workspace, 1);
    check(clEnqueueNDRangeKernel(stream_.queue(), step.kernel.get(), 1, nullptr, &step.allThreads,
                                 &step.threads, 0, nullptr, nullptr),
          "a launch");
  }
}

}  // namespace trestle::opencl
