// Package otel traces and measures a connection by OpenTelemetry's messaging
// conventions.
//
//	tracing, err := otel.Middleware(otel.Config{})
//	conn, err := transport.Config{URL: url, Middleware: []messaging.Middleware{tracing}}.Open(ctx)
//
// A publish or a call makes a "send" span, whose context travels in the
// message's headers. Each attempt to handle the message makes a "process" span
// that is its child, so one trace holds a message's retries and a call's
// server. A span ends when the handler returns, even with Pending.
//
// The metrics are messaging.client.sent.messages,
// messaging.client.operation.duration, messaging.client.consumed.messages and
// messaging.process.duration.
package otel

import (
	"errors"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/semconv/v1.44.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferrymq/ferry/messaging"
)

const scope = "github.com/ferrymq/ferry/messaging/otel"

// Config says where spans and metrics go.
type Config struct {
	TracerProvider trace.TracerProvider          // the global one if nil
	MeterProvider  metric.MeterProvider          // the global one if nil
	Propagator     propagation.TextMapPropagator // W3C Trace Context and Baggage if nil
}

type instruments struct {
	tracer          trace.Tracer
	propagator      propagation.TextMapPropagator
	contextHeaders  []string
	sent            messagingconv.ClientSentMessages
	sendDuration    messagingconv.ClientOperationDuration
	consumed        messagingconv.ClientConsumedMessages
	processDuration messagingconv.ProcessDuration
}

// Middleware returns the middleware to put in transport.Config. It fails only
// if the MeterProvider refuses an instrument.
func Middleware(cfg Config) (messaging.Middleware, error) {
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	if cfg.Propagator == nil {
		cfg.Propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	in := &instruments{
		tracer:         cfg.TracerProvider.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator:     cfg.Propagator,
		contextHeaders: cfg.Propagator.Fields(),
	}
	meter := cfg.MeterProvider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	var errs [4]error
	in.sent, errs[0] = messagingconv.NewClientSentMessages(meter)
	in.sendDuration, errs[1] = messagingconv.NewClientOperationDuration(meter, seconds)
	in.consumed, errs[2] = messagingconv.NewClientConsumedMessages(meter)
	in.processDuration, errs[3] = messagingconv.NewProcessDuration(meter, seconds)
	if err := errors.Join(errs[:]...); err != nil {
		return messaging.Middleware{}, fmt.Errorf("otel: create instruments: %w", err)
	}
	return messaging.Middleware{Publish: in.publish, Call: in.call, Handle: in.handle}, nil
}
