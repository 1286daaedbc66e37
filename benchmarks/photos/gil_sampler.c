// Counts the profiling timer's ticks, and those that find the running thread holding the GIL.
#include <signal.h>
#include <stdatomic.h>

int PyGILState_Check(void);

atomic_long ticks, ticks_with_gil;

static void on_tick(int number) {
  (void)number;
  ++ticks;
  ticks_with_gil += PyGILState_Check();
}

void install(void) {
  const struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_RESTART};
  sigaction(SIGPROF, &action, 0);
}
