package otel

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.44.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferrymq/ferry/messaging"
)

// Attributes for what the conventions do not cover.
const (
	attemptKey = attribute.Key("messaging.ferry.attempt")
	statusKey  = attribute.Key("messaging.ferry.status")
)

// An operation is what the spans and metrics of one kind of work share.
type operation struct {
	spanName   string
	attributes []attribute.KeyValue
	set        attribute.Set
}

func newOperation(at messaging.Endpoint, name, destination string, more ...attribute.KeyValue) *operation {
	attributes := slices.Concat(more, []attribute.KeyValue{semconv.MessagingSystemKey.String(at.System), semconv.MessagingOperationName(name)})
	return &operation{
		spanName:   strings.TrimSpace(name + " " + destination),
		attributes: attributes,
		set:        attribute.NewSet(slices.Clone(attributes)...),
	}
}

// failing returns the metric attributes of the operation with this error type.
func (op *operation) failing(errorType string) attribute.Set {
	if errorType == "" {
		return op.set
	}
	return attribute.NewSet(append(op.set.ToSlice(), semconv.ErrorTypeKey.String(errorType))...)
}

func destinationOf(m *messaging.Message) string { return cmp.Or(m.Topic, m.Queue, m.Exchange) }

// describe adds to a span what is particular to one message.
func describe(span trace.Span, at messaging.Endpoint, m *messaging.Message, more ...attribute.KeyValue) {
	attributes := append(make([]attribute.KeyValue, 0, 8), more...)
	// Exporters refuse text that is not UTF-8, and these may hold any bytes.
	add := func(key attribute.Key, text string) {
		if text != "" {
			attributes = append(attributes, key.String(strings.ToValidUTF8(text, "\uFFFD")))
		}
	}
	add(semconv.MessagingMessageIDKey, m.ID)
	add(semconv.MessagingMessageConversationIDKey, m.CorrelationID)
	add(semconv.MessagingRabbitMQDestinationRoutingKeyKey, m.RoutingKey)
	add(semconv.MessagingClientIDKey, at.Name)
	span.SetAttributes(append(attributes, semconv.MessagingMessageBodySize(len(m.Body)))...)
}

func fail(span trace.Span, errorType, description string) {
	span.SetAttributes(semconv.ErrorTypeKey.String(errorType))
	span.SetStatus(codes.Error, strings.ToValidUTF8(description, "\uFFFD"))
}

var errorTypes = []struct {
	err  error
	name string
}{
	{messaging.ErrBlocked, "blocked"},
	{messaging.ErrUnconfirmed, "unconfirmed"},
	{messaging.ErrNoRoute, "no_route"},
	{messaging.ErrInvalid, "invalid"},
	{messaging.ErrUnauthorized, "unauthorized"},
	{messaging.ErrUnsupported, "unsupported"},
	{messaging.ErrClosed, "closed"},
	{context.DeadlineExceeded, "timeout"},
	{context.Canceled, "canceled"},
}

// errorTypeOf names an error from a short fixed list, as a metric needs. It is
// empty for nil.
func errorTypeOf(err error) string {
	if err == nil {
		return ""
	}
	for _, t := range errorTypes {
		if errors.Is(err, t.err) {
			return t.name
		}
	}
	if _, ok := errors.AsType[*messaging.RemoteError](err); ok {
		return "remote"
	}
	return "_OTHER"
}
