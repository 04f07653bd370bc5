package main

import (
	"runtime"
	"syscall"
	"time"
)

// A result is what one run measured.
type result struct {
	rate     float64 // messages handled a second
	p50, p99 float64 // seconds from publish to handler; 0 if not measured
	cpu      float64 // seconds of this process's CPU a message
	allocs   float64 // in this process, a message
}

// A meter measures the process from its start until read.
type meter struct {
	start  time.Time
	cpu    time.Duration
	allocs uint64
}

func startMeter() meter {
	runtime.GC() // an earlier run's garbage is not this one's cost
	return meter{allocs: allocations(), cpu: cpuTime(), start: time.Now()}
}

func (m meter) read(messages int, latencies []float64) result {
	elapsed, n := time.Since(m.start), float64(messages)
	return result{
		rate:   n / elapsed.Seconds(),
		cpu:    (cpuTime() - m.cpu).Seconds() / n,
		allocs: float64(allocations()-m.allocs) / n,
		p50:    quantile(latencies, 0.5),
		p99:    quantile(latencies, 0.99),
	}
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it cannot fail for this process
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}
