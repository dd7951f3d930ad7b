"""The most bytes that tensors held at once, counted from the CPU allocator's own record."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """Counts only what `function` allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        function()
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
