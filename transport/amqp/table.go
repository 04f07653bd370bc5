package amqp

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"time"

	"github.com/rabbitmq/amqp091-go"
)

// A Table holds typed AMQP headers, as a Message's Native.
//
// Its values are nil, bool, integers, floats, string, []byte, time.Time,
// amqp091.Decimal, and slices and string-keyed maps of these. An int is sent
// as an int64. Any string-keyed map is accepted in place of a Table.
type Table = amqp091.Table

// The library drops the connection on reading more than these.
const (
	maxTableDepth   = 32
	maxTableEntries = 8192
)

// toTable makes a deep copy of a string-keyed map, in types that the library
// sends unharmed.
func toTable(m any) (Table, error) {
	value, err := toField(m, 0)
	table, ok := value.(Table)
	if err == nil && !ok {
		err = fmt.Errorf("a %T is not a map with string keys, such as an amqp.Table", m)
	}
	return table, err
}

func toField(value any, depth int) (any, error) {
	switch v := value.(type) {
	case nil, bool, int8, uint8, int16, uint16, int32, uint32, int64, string, time.Time, amqp091.Decimal:
		return v, nil
	case float32:
		return v, checkFinite(float64(v))
	case float64:
		return v, checkFinite(v)
	case []byte:
		return bytes.Clone(v), nil
	}
	switch v := reflect.ValueOf(value); {
	case v.CanInt():
		return v.Int(), nil
	case v.CanUint() && v.Uint() <= math.MaxInt64:
		return int64(v.Uint()), nil
	case v.Kind() == reflect.String:
		return v.String(), nil
	case v.Kind() == reflect.Slice, v.Kind() == reflect.Map && v.Type().Key().Kind() == reflect.String:
		if depth > maxTableDepth || v.Len() > maxTableEntries {
			return nil, fmt.Errorf("a table or array may have %d entries and be nested %d deep", maxTableEntries, maxTableDepth)
		}
		if v.Kind() == reflect.Slice {
			return toArray(v, depth)
		}
		return toNestedTable(v, depth)
	}
	return nil, fmt.Errorf("AMQP cannot carry this %T", value)
}

// checkFinite refuses the floats that RabbitMQ 3 cannot parse.
func checkFinite(f float64) error {
	if math.IsNaN(f) || math.IsInf(f, 0) {
		return fmt.Errorf("RabbitMQ cannot carry the float %v", f)
	}
	return nil
}

func toArray(v reflect.Value, depth int) (array []any, err error) {
	array = make([]any, v.Len())
	for i := range array {
		if array[i], err = toField(v.Index(i).Interface(), depth+1); err != nil {
			return nil, err
		}
	}
	return array, nil
}

func toNestedTable(v reflect.Value, depth int) (table Table, err error) {
	table = make(Table, v.Len())
	for key, value := range v.Seq2() {
		name := key.String()
		if len(name) > maxShortString {
			return nil, fmt.Errorf("a name is longer than %d bytes", maxShortString)
		}
		if table[name], err = toField(value.Interface(), depth+1); err != nil {
			if depth == 0 {
				err = fmt.Errorf("%q: %w", name, err)
			}
			return nil, err
		}
	}
	return table, nil
}

// cloneField makes a deep copy of a value that the library read.
func cloneField(value any) any {
	switch v := value.(type) {
	case []byte:
		return bytes.Clone(v)
	case []any:
		array := make([]any, len(v))
		for i := range v {
			array[i] = cloneField(v[i])
		}
		return array
	case Table:
		table := make(Table, len(v))
		for name := range v {
			table[name] = cloneField(v[name])
		}
		return table
	}
	return value
}

// fieldSize is at least the bytes that a value takes in a frame.
func fieldSize(value any) int {
	size := 1 + 4 // its type and length
	switch v := value.(type) {
	case string:
		size += len(v)
	case []byte:
		size += len(v)
	case []any:
		for _, element := range v {
			size += fieldSize(element)
		}
	case Table:
		for name, element := range v {
			size += 1 + len(name) + fieldSize(element)
		}
	default:
		size = 1 + 8
	}
	return size
}

// number reads a header as Ferry or the broker writes it.
func number(t Table, name string) (int64, bool) {
	switch v := t[name].(type) {
	case int64:
		return v, true
	case int32:
		return int64(v), true
	}
	return 0, false
}

// count reads a header that counts something. Nonsense is zero.
func count(t Table, name string) int {
	n, _ := number(t, name)
	return int(min(max(n, 0), math.MaxInt32-1))
}

func text(t Table, name string) string {
	s, _ := t[name].(string)
	return s
}
