package otel_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/ferrymq/ferry/internal/brokertest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/messaging/otel"
	"github.com/ferrymq/ferry/transport"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

type observed struct {
	messaging.Connection
	spans   *tracetest.SpanRecorder
	metrics *sdkmetric.ManualReader
}

func observe(t *testing.T, url string) observed {
	o := observed{spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader()}
	tracing := must(otel.Middleware(otel.Config{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(o.spans)),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(o.metrics)),
	}))
	o.Connection = brokertest.Open(t, transport.Config{URL: url, Middleware: []messaging.Middleware{tracing}})
	return o
}

// tree describes each span with its parent, in a fixed order.
func (o observed) tree() []string {
	spans, names := o.spans.Ended(), map[string]string{}
	for _, span := range spans {
		name, attributes := span.Name(), attribute.NewSet(span.Attributes()...)
		if attempt, ok := attributes.Value("messaging.ferry.attempt"); ok {
			name += fmt.Sprint(" #", attempt.AsInt64())
		}
		names[span.SpanContext().SpanID().String()] = name
	}
	var lines []string
	for _, span := range spans {
		lines = append(lines, fmt.Sprintf("%s > %s (%v, %v)", names[span.Parent().SpanID().String()],
			names[span.SpanContext().SpanID().String()], span.SpanKind(), span.Status().Code))
	}
	slices.Sort(lines)
	return lines
}

// counts sums each metric's measurements by operation and error type.
func (o observed) counts() map[string]int {
	var collected metricdata.ResourceMetrics
	check(o.metrics.Collect(context.Background(), &collected))
	counts := map[string]int{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		add := func(set attribute.Set, n int) {
			errorType, _ := set.Value("error.type")
			counts[strings.TrimSpace(m.Name+" "+errorType.AsString())] += n
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				add(point.Attributes, int(point.Value))
			}
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints {
				add(point.Attributes, int(point.Count))
			}
		}
	}
	return counts
}

func TestOneTraceSpansPublishRetryAndCall(t *testing.T) {
	brokertest.Each(t, func(t *testing.T, url string) {
		ctx, o := t.Context(), observe(t, url)
		consumer, rpc := must(o.Consumer(ctx, messaging.ConsumerConfig{})), must(o.RPC(ctx, messaging.RPCConfig{}))
		must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: "prices"},
			func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
				return messaging.Ack, nil
			}))
		called := make(chan error)
		must(consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: "orders/+", Retry: messaging.RetryPolicy{Delay: time.Millisecond}},
			func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
				switch d.Attempt {
				case 1:
					return messaging.Ack, errors.New("boom")
				case 2:
					panic("bang")
				}
				// The old context in these headers must give way to the call's.
				_, err := rpc.Call(ctx, messaging.Message{Queue: "prices", Headers: d.Headers})
				called <- err
				return messaging.Ack, nil
			}))

		headers := map[string]string{"mine": "1"}
		check(must(o.Publisher(ctx, messaging.PublisherConfig{})).Publish(ctx, messaging.Message{Topic: "orders/new", Headers: headers}))
		check(<-called)
		check(o.Close(ctx))

		if len(headers) != 1 {
			t.Errorf("the caller's headers became %v", headers)
		}
		if got, want := o.tree(), []string{
			" > send orders/new (producer, Unset)",
			"process orders/+ #3 > send prices (client, Unset)",
			"send orders/new > process orders/+ #1 (consumer, Error)",
			"send orders/new > process orders/+ #2 (consumer, Error)",
			"send orders/new > process orders/+ #3 (consumer, Unset)",
			"send prices > process prices #1 (consumer, Unset)",
		}; !slices.Equal(got, want) {
			t.Errorf("spans:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
		if got, want := o.counts(), map[string]int{
			"messaging.client.sent.messages": 2, "messaging.client.operation.duration": 2, "messaging.client.consumed.messages": 4,
			"messaging.process.duration": 2, "messaging.process.duration _OTHER": 1, "messaging.process.duration panic": 1,
		}; !maps.Equal(got, want) {
			t.Errorf("metrics: %v\nwant: %v", got, want)
		}
	})
}

func TestABatchCountsEachMessagesOutcome(t *testing.T) {
	o := observe(t, brokertest.Memory(t))
	err := must(o.Publisher(t.Context(), messaging.PublisherConfig{})).Publish(t.Context(),
		messaging.Message{Topic: "a"}, messaging.Message{Queue: "missing"}, messaging.Message{Topic: "b"})
	if !errors.Is(err, messaging.ErrNoRoute) {
		t.Fatalf("got %v", err)
	}
	if got, want := o.counts(), map[string]int{
		"messaging.client.sent.messages": 2, "messaging.client.sent.messages no_route": 1, "messaging.client.operation.duration no_route": 1,
	}; !maps.Equal(got, want) {
		t.Errorf("metrics: %v\nwant: %v", got, want)
	}
	if got, want := o.tree(), []string{" > send (producer, Error)"}; !slices.Equal(got, want) {
		t.Errorf("spans: %q, want %q", got, want)
	}
}

func TestAMessageWithNoRoomForTheContextGoesWithout(t *testing.T) {
	many := map[string]string{}
	for i := range messaging.MaxHeaders {
		many[fmt.Sprint("h", i)] = ""
	}
	o := observe(t, brokertest.Memory(t))
	publisher := must(o.Publisher(t.Context(), messaging.PublisherConfig{Topology: messaging.Topology{Queues: []messaging.Queue{{Name: "q"}}}}))
	for name, headers := range map[string]map[string]string{"many": many, "large": {"h": strings.Repeat("x", messaging.MaxHeadersSize-1)}} {
		if err := publisher.Publish(t.Context(), messaging.Message{Queue: "q", Headers: headers}); err != nil {
			t.Errorf("%s headers: %v", name, err)
		} else if got := must(o.Admin().Get(t.Context(), "q")); !maps.Equal(got.Headers, headers) {
			t.Errorf("%s headers arrived changed", name)
		}
	}
}

func TestOtherPackagesDoNotLinkOpenTelemetry(t *testing.T) {
	deps := string(must(exec.CommandContext(t.Context(), "go", "list", "-deps", "github.com/ferrymq/ferry/transport/all").Output()))
	if !strings.Contains(deps, "ferry/messaging\n") || strings.Contains(deps, "opentelemetry") {
		t.Errorf("transport/all depends on:\n%s", deps)
	}
}
