package otel

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferrymq/ferry/messaging"
)

// processOperation describes a subscription. One with a topic goes by its
// pattern, since its queue's name may be random.
func processOperation(at messaging.Endpoint) *operation {
	destination, named := at.Queue, semconv.MessagingDestinationName(at.Queue)
	if at.Topic != "" {
		destination, named = at.Topic, semconv.MessagingDestinationTemplate(at.Topic)
	}
	attributes := []attribute.KeyValue{semconv.MessagingOperationTypeProcess, named}
	if at.Group != "" {
		attributes = append(attributes, semconv.MessagingConsumerGroupName(at.Group))
	}
	return newOperation(at, "process", destination, attributes...)
}

func (in *instruments) handle(at messaging.Endpoint, next messaging.Handler) messaging.Handler {
	op := processOperation(at)
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(op.attributes...)}
	return func(ctx context.Context, d *messaging.Delivery) (status messaging.ConsumerStatus, err error) {
		ctx = in.propagator.Extract(ctx, propagation.MapCarrier(d.Headers))
		creation := trace.LinkFromContext(ctx)
		ctx, span := in.tracer.Start(ctx, op.spanName, options...)
		defer span.End()
		if span.IsRecording() {
			span.AddLink(creation)
			describe(span, at, &d.Message, attemptKey.Int(d.Attempt), semconv.MessagingDestinationSubscriptionName(at.Queue),
				semconv.MessagingDestinationName(strings.ToValidUTF8(destinationOf(&d.Message), "\uFFFD")))
		}
		in.consumed.AddSet(ctx, 1, op.set)

		start, errorType, description := time.Now(), "panic", "the handler panicked"
		defer func() {
			if errorType != "" {
				fail(span, errorType, description)
			}
			in.processDuration.RecordSet(ctx, time.Since(start).Seconds(), op.failing(errorType))
		}()
		status, err = next(ctx, d)
		settled := status
		if errorType = errorTypeOf(err); err != nil {
			description = fmt.Sprint(err)
			if status != messaging.Drop {
				settled = messaging.Requeue
			}
		}
		span.SetAttributes(statusKey.String(settled.String()))
		return status, err
	}
}
