package memory

import (
	"fmt"
	"reflect"

	"github.com/ferrymq/ferry/messaging"
)

// maxNativeDepth stops the copying of a map that contains itself.
const maxNativeDepth = 64

// copyNative returns a deep copy of a map with string keys.
func copyNative(native any) (any, error) {
	if native == nil {
		return nil, nil
	}
	v := reflect.ValueOf(native)
	if v.Kind() != reflect.Map || v.Type().Key().Kind() != reflect.String {
		return nil, fmt.Errorf("%w: a Message.Native of type %T; memory carries only a map with string keys", messaging.ErrUnsupported, native)
	}
	copied := reflect.New(v.Type()).Elem()
	if err := deepCopy(copied, v, maxNativeDepth); err != nil {
		return nil, err
	}
	return copied.Interface(), nil
}

// deepCopy sets dst, which is zero, to a copy of src. A struct, such as a
// time.Time, is copied as a value.
func deepCopy(dst, src reflect.Value, depth int) (err error) {
	if depth == 0 {
		return fmt.Errorf("%w: Message.Native is nested too deeply, or contains itself", messaging.ErrInvalid)
	}
	if src.IsZero() {
		return nil
	}
	copyOf := func(v reflect.Value) reflect.Value {
		copied := reflect.New(v.Type()).Elem()
		if err == nil {
			err = deepCopy(copied, v, depth-1)
		}
		return copied
	}
	switch src.Kind() {
	case reflect.Interface:
		dst.Set(copyOf(src.Elem()))
	case reflect.Map:
		dst.Set(reflect.MakeMapWithSize(src.Type(), src.Len()))
		for key, value := range src.Seq2() {
			dst.SetMapIndex(key, copyOf(value))
		}
	case reflect.Slice:
		dst.Set(reflect.MakeSlice(src.Type(), src.Len(), src.Len()))
		if src.Type().Elem().Kind() == reflect.Uint8 {
			reflect.Copy(dst, src)
			break
		}
		for i := range src.Len() {
			dst.Index(i).Set(copyOf(src.Index(i)))
		}
	case reflect.Pointer, reflect.Chan, reflect.Func, reflect.UnsafePointer:
		return fmt.Errorf("%w: Message.Native holds a %s, which no broker can carry", messaging.ErrInvalid, src.Type())
	default:
		dst.Set(src)
	}
	return err
}
