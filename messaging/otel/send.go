package otel

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferrymq/ferry/messaging"
)

// A sender instruments one publisher or RPC client.
type sender struct {
	*instruments
	at   messaging.Endpoint
	kind trace.SpanKind
	last atomic.Pointer[route] // most senders keep to one destination
}

type route struct {
	destination string
	*operation
}

func (in *instruments) publish(at messaging.Endpoint, next messaging.PublishFunc) messaging.PublishFunc {
	s := &sender{instruments: in, at: at, kind: trace.SpanKindProducer}
	return func(ctx context.Context, msgs ...messaging.Message) error {
		return s.send(ctx, msgs, func(ctx context.Context) error { return next(ctx, msgs...) })
	}
}

func (in *instruments) call(at messaging.Endpoint, next messaging.CallFunc) messaging.CallFunc {
	s := &sender{instruments: in, at: at, kind: trace.SpanKindClient}
	return func(ctx context.Context, req messaging.Message) (reply messaging.Message, err error) {
		msgs := []messaging.Message{req}
		err = s.send(ctx, msgs, func(ctx context.Context) (err error) {
			reply, err = next(ctx, msgs[0])
			return err
		})
		return reply, err
	}
}

// send runs next in a span, whose context it first puts in each message.
func (s *sender) send(ctx context.Context, msgs []messaging.Message, next func(context.Context) error) error {
	op := s.operationTo(commonDestination(msgs))
	ctx, span := s.tracer.Start(ctx, op.spanName, trace.WithSpanKind(s.kind), trace.WithAttributes(op.attributes...))
	defer span.End()
	if len(msgs) != 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(msgs)))
	} else if span.IsRecording() {
		describe(span, s.at, &msgs[0])
	}
	s.inject(ctx, msgs)

	start := time.Now()
	err := next(ctx)
	errorType := errorTypeOf(err)
	s.sendDuration.RecordSet(ctx, time.Since(start).Seconds(), op.failing(errorType))
	if err != nil {
		fail(span, errorType, err.Error())
	}
	if batch, ok := errors.AsType[*messaging.BatchError](err); ok {
		for _, err := range batch.Errs {
			s.sent.AddSet(ctx, 1, op.failing(errorTypeOf(err)))
		}
	} else {
		s.sent.AddSet(ctx, int64(len(msgs)), op.failing(errorType))
	}
	return err
}

// inject gives each message new headers with ctx in them, in place of any
// context that it had when it was received. A message with no room for them
// goes without, since tracing must not fail a publish.
func (s *sender) inject(ctx context.Context, msgs []messaging.Message) {
	carried := propagation.MapCarrier{}
	s.propagator.Inject(ctx, carried)
	if len(carried) == 0 {
		return
	}
	for i := range msgs {
		headers := make(map[string]string, len(msgs[i].Headers)+len(carried))
		maps.Copy(headers, msgs[i].Headers)
		for _, name := range s.contextHeaders {
			delete(headers, name)
		}
		if hasRoom(headers, carried) {
			maps.Copy(headers, carried)
		}
		msgs[i].Headers = headers
	}
}

func hasRoom(headers, carried map[string]string) bool {
	size := 0
	for _, h := range [...]map[string]string{headers, carried} {
		for name, value := range h {
			size += len(name) + len(value)
		}
	}
	return size <= messaging.MaxHeadersSize && len(headers)+len(carried) <= messaging.MaxHeaders
}

func (s *sender) operationTo(destination string) *operation {
	if r := s.last.Load(); r != nil && r.destination == destination {
		return r.operation
	}
	r := &route{destination: destination}
	if name := strings.ToValidUTF8(destination, "\uFFFD"); name != "" {
		r.operation = newOperation(s.at, "send", name, semconv.MessagingOperationTypeSend, semconv.MessagingDestinationName(name))
	} else {
		r.operation = newOperation(s.at, "send", "", semconv.MessagingOperationTypeSend)
	}
	s.last.Store(r)
	return r.operation
}

// commonDestination is where all of msgs go, or empty if they part ways.
func commonDestination(msgs []messaging.Message) (destination string) {
	for i := range msgs {
		if i > 0 && destinationOf(&msgs[i]) != destination {
			return ""
		}
		destination = destinationOf(&msgs[i])
	}
	return destination
}
