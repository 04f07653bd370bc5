package memory_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
)

var benchmarkBrokers atomic.Int64

// connect opens a broker that records nothing.
func connect(tb testing.TB) messaging.Connection {
	conn := must(transport.Open(tb.Context(), fmt.Sprint("memory://plain-", benchmarkBrokers.Add(1))))
	tb.Cleanup(func() { check(tb, conn.Close(context.Background())) })
	return conn
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// A workload is measured from the first publish to the last handler.
type workload struct {
	publishers, batch int
	fanOut            int // subscriptions that get each message
	idle              int // wildcard subscriptions that get none
}

// prepare returns a function that passes at least n messages of 256 bytes.
func (w workload) prepare(tb testing.TB) func(n int) {
	ctx, conn := tb.Context(), connect(tb)
	var left atomic.Int64
	done := make(chan struct{}, 1)
	handle := func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
		if left.Add(-1) == 0 {
			done <- struct{}{}
		}
		return messaging.Ack, nil
	}
	consumer := must(conn.Consumer(ctx, messaging.ConsumerConfig{}))
	for i := range w.fanOut {
		must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: "orders/created", Group: fmt.Sprint("g", i)}, handle))
	}
	for i := range w.idle {
		must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: fmt.Sprintf("orders/%d/+", i)}, handle))
	}
	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))
	batch := slices.Repeat([]messaging.Message{{Topic: "orders/created", Body: make([]byte, 256)}}, w.batch)
	return func(n int) {
		rounds := (n-1)/(w.publishers*w.batch*w.fanOut) + 1
		left.Store(int64(rounds * w.publishers * w.batch * w.fanOut))
		var publishers sync.WaitGroup
		for range w.publishers {
			publishers.Go(func() {
				for range rounds {
					if err := publisher.Publish(ctx, batch...); err != nil {
						panic(err)
					}
				}
			})
		}
		publishers.Wait()
		<-done
	}
}

func BenchmarkEndToEnd(b *testing.B) {
	for _, c := range []struct {
		name string
		workload
	}{
		{"1-publisher", workload{1, 1, 1, 0}},
		{"64-publishers", workload{64, 1, 1, 0}},
		{"batches", workload{1, 100, 1, 0}},
		{"fan-out-100", workload{1, 1, 100, 0}},
		{"10000-wildcards", workload{1, 1, 1, 10_000}},
	} {
		b.Run(c.name, func(b *testing.B) {
			pass := c.prepare(b)
			b.ReportAllocs()
			b.ResetTimer()
			for left := b.N; left > 0; left -= 1e6 { // the broker may have to hold them all
				pass(min(left, 1e6))
			}
			b.StopTimer()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
		})
	}
}

func BenchmarkCall(b *testing.B) {
	ctx, conn := b.Context(), connect(b)
	must(must(conn.Consumer(ctx, messaging.ConsumerConfig{})).Subscribe(ctx, messaging.SubscriptionConfig{Queue: "echo"},
		func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			return messaging.Ack, d.Reply(ctx, messaging.Message{Body: d.Body})
		}))
	rpc, request := must(conn.RPC(ctx, messaging.RPCConfig{})), messaging.Message{Queue: "echo", Body: make([]byte, 256)}
	b.ReportAllocs()
	for b.Loop() {
		must(rpc.Call(ctx, request))
	}
}

func TestAMessageCostsAtMostSixAllocations(t *testing.T) {
	const n = 5000
	pass := workload{1, 1, 1, 0}.prepare(t)
	if got := testing.AllocsPerRun(2, func() { pass(n) }) / n; got > 6 {
		t.Errorf("%.1f allocations a message", got)
	}
}
