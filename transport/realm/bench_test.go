package realm_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// The benchmarks run a server with storage and fsync on in this process, so
// their allocations are the client's and the server's together.

const (
	benchBodySize = 256
	benchMaxLead  = 50_000 // messages
)

// BenchmarkEndToEnd times messages from the first publish to the last handler.
func BenchmarkEndToEnd(b *testing.B) {
	for _, load := range []struct {
		name              string
		publishers, batch int
		fast              bool // no confirms, no acknowledgements, no disk
	}{
		{"durable/batches", 1, 1000, false},
		{"durable/64 publishers", 64, 1, false},
		{"durable/1 publisher", 1, 1, false},
		{"unconfirmed/singly", 1, 1, true},
		{"unconfirmed/batches", 1, 100, true},
	} {
		b.Run(load.name, func(b *testing.B) {
			n := serve(b, server.Config{})
			sub := messaging.SubscriptionConfig{Queue: "bench", Prefetch: 2048}
			m := messaging.Message{Queue: "bench", Body: make([]byte, benchBodySize)}
			if load.fast {
				sub.Queue, sub.Topic, sub.NoAck = "", "bench", true
				m.Queue, m.Topic = "", "bench"
			}
			var published, handled atomic.Int64
			done := make(chan struct{})
			open(b, n.url()).subscribe("", sub, func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
				if handled.Add(1) == int64(b.N) {
					close(done)
				}
				return messaging.Ack, nil
			})
			publisher := open(b, n.url()).publisher(messaging.PublisherConfig{NoConfirm: load.fast})
			batch := slices.Repeat([]messaging.Message{m}, load.batch)
			share(b, load.publishers, load.batch, func(count int) error {
				// Nothing holds an unconfirmed publisher back, and a queue in memory is bounded.
				for ahead := published.Add(int64(count)); load.fast && ahead-handled.Load() > benchMaxLead; {
					time.Sleep(time.Millisecond)
				}
				return publisher.Publish(b.Context(), batch[:count]...)
			})
			receive(b, done)
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
		})
	}
}

func BenchmarkRPC(b *testing.B) {
	for name, callers := range map[string]int{"1 caller": 1, "64 callers": 64} {
		b.Run(name, func(b *testing.B) {
			n := serve(b, server.Config{})
			open(b, n.url()).subscribe("", messaging.SubscriptionConfig{Topic: "echo", Prefetch: 512}, echo)
			rpc := must[messaging.RPC](b)(open(b, n.url()).RPC(b.Context(), messaging.RPCConfig{}))
			request := messaging.Message{Topic: "echo", Body: make([]byte, benchBodySize)}
			share(b, callers, 1, func(int) error { return errOf(rpc.Call(b.Context(), request)) })
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
		})
	}
}

// share starts the clock and has workers do b.N units, up to step at a time.
func share(b *testing.B, workers, step int, do func(count int) error) {
	var taken atomic.Int64
	var working sync.WaitGroup
	b.ReportAllocs()
	b.ResetTimer()
	for range workers {
		working.Go(func() {
			for {
				left := b.N - int(taken.Add(int64(step))) + step
				if left <= 0 {
					return
				}
				if err := do(min(left, step)); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	if working.Wait(); b.Failed() {
		b.FailNow()
	}
}
