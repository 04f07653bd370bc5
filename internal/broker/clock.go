package broker

import (
	"container/heap"
	"math"
	"time"
)

// now is the wall clock in Unix nanoseconds, which outlasts a restart.
func now() int64 { return time.Now().UnixNano() }

func after(d time.Duration) int64 {
	t := now()
	return t + min(int64(d), math.MaxInt64-t)
}

// An alarm calls ring, under the Broker's lock, once its time has come.
type alarm struct {
	ring  func()
	at    int64 // 0 while it is not set
	index int
}

// A clock runs all of a Broker's alarms on one timer.
type clock struct {
	onTimer func()
	alarms  alarmHeap
	timer   *time.Timer
	wakeAt  int64 // when the timer fires, or 0
	stopped bool
}

// set moves an alarm to a time, or clears it if that is 0.
func (c *clock) set(a *alarm, at int64) {
	if a.at == at {
		return
	}
	if a.at != 0 {
		heap.Remove(&c.alarms, a.index)
	}
	if a.at = at; at != 0 {
		heap.Push(&c.alarms, a)
		c.arm()
	}
}

// arm makes the timer fire no later than the first alarm.
func (c *clock) arm() {
	if c.stopped || len(c.alarms) == 0 || c.wakeAt != 0 && c.wakeAt <= c.alarms[0].at {
		return
	}
	c.wakeAt = c.alarms[0].at
	if wait := time.Duration(c.wakeAt - now()); c.timer == nil {
		c.timer = time.AfterFunc(wait, c.onTimer)
	} else {
		c.timer.Reset(wait)
	}
}

func (c *clock) stop() {
	c.stopped = true
	if c.timer != nil {
		c.timer.Stop()
	}
}

func (b *Broker) ringAlarms() {
	b.mu.Lock()
	defer b.unlock()
	c := &b.clock
	for t := now(); !c.stopped && len(c.alarms) > 0 && c.alarms[0].at <= t; {
		a := c.alarms[0]
		c.set(a, 0)
		a.ring()
	}
	c.wakeAt = 0
	c.arm()
}

type alarmHeap []*alarm

func (h alarmHeap) Len() int           { return len(h) }
func (h alarmHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h alarmHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *alarmHeap) Push(x any) {
	a := x.(*alarm)
	a.index = len(*h)
	*h = append(*h, a)
}

func (h *alarmHeap) Pop() any {
	last := len(*h) - 1
	a := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return a
}
